"""Tools that replace or reset a model's batch norms."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.optim.swa_utils import AveragedModel, update_bn

import gpu_nn2d
from tests.fusion.models import (
    CHANNELS,
    Residual,
    assert_same_step,
    batch,
    foreign_layers,
    fusions,
    network,
    twins,
)


def test_sync_batchnorm_conversion(pair):
    stock, ours = map(nn.SyncBatchNorm.convert_sync_batchnorm, pair)
    assert type(ours[2]) is nn.SyncBatchNorm
    for training in (True, False):
        assert_same_step(stock.train(training), ours.train(training), batch())


@pytest.mark.parametrize("fuse_again", [False, True])
@pytest.mark.parametrize("tool", ["convert_sync_batchnorm", "freeze_batch_norm_2d"])
def test_timms_tools_keep_every_activation(tool, fuse_again):
    norm_act = pytest.importorskip("timm.layers.norm_act")
    x = batch()
    pair = twins(nn.Sequential(Residual(), foreign_layers()))
    stock, ours = (getattr(norm_act, tool)(model).to(x) for model in pair)
    if fuse_again:
        gpu_nn2d.fuse(ours)
        if tool == "freeze_batch_norm_2d":
            assert fusions(ours, x) == ["relu", "add+relu", "relu", "silu", "hardswish"]
    assert_same_step(stock, ours, x)


def test_conv_bn_folding():
    stock, fused = twins(Residual().eval())
    fused.conv2, fused.bn2 = fuse_conv_bn_eval(fused.conv2, fused.bn2), nn.Identity()
    x = batch()
    torch.testing.assert_close(fused(x), stock(x))
    assert fusions(fused, x) == ["relu"]


def test_update_bn(target):
    batches = [batch(), batch((2, CHANNELS, 3, 4))]
    stock, fused = map(AveragedModel, twins(Residual()))
    for model in (stock, fused):
        update_bn(batches, model)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict())
    assert fused.module.bn1.momentum == 0.1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_quantizations_fuse_modules_needs_revert():
    fuse_modules = pytest.importorskip("torch.ao.quantization").fuse_modules
    stock, fused = twins(network().eval())
    with pytest.raises(AssertionError, match="did not find fuser method"):
        fuse_modules(copy.deepcopy(fused), ["0", "1"])
    x = batch()
    torch.testing.assert_close(fuse_modules(gpu_nn2d.revert(fused), ["0", "1"])(x), stock(x))
