"""Opacus's privacy guard treats our batch norms as it treats stock's."""

import pytest
from torch import nn

import gpu_nn2d


@pytest.mark.parametrize("kind", ["BatchNorm2d", "SyncBatchNorm"])
@pytest.mark.parametrize("track_running_stats", [True, False])
@pytest.mark.parametrize("built_as_ours", [True, False])
def test_it_refuses_and_replaces_them(kind, track_running_stats, built_as_ours):
    validator = pytest.importorskip("opacus.validators").ModuleValidator

    def build(home):
        norm = getattr(home, kind)(4, track_running_stats=track_running_stats)
        return nn.Sequential(nn.Conv2d(3, 4, 1), norm, nn.ReLU())

    def forget():
        for table in (validator.VALIDATORS, validator.FIXERS):
            table.pop(getattr(gpu_nn2d, kind), None)

    stock, ours = build(nn), build(gpu_nn2d) if built_as_ours else gpu_nn2d.fuse(build(nn))
    forget()  # as if Opacus had been imported only now
    expected, actual = (list(map(type, validator.validate(model))) for model in (stock, ours))
    assert actual == expected != []
    forget()
    assert type(validator.fix(ours)[1]) is nn.GroupNorm
