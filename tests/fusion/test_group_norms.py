"""`fuse` finds group norms and instance norms, in hand-written blocks and in libraries' models."""

import collections
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import gpu_nn2d
from tests.fusion.models import (
    CHANNELS,
    assert_same_step,
    batch,
    conv,
    description,
    frozen,
    fusions,
    step,
    twins,
)
from tests.support import torchscript
from tests.support.targets import activate


class Block(nn.Module):
    """A residual block of nnU-Net's kind, and then one of CycleGAN's."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm1, self.norm2 = conv(), nn.GroupNorm(2, CHANNELS), nn.GroupNorm(1, CHANNELS)
        self.tail = nn.Sequential(conv(), nn.InstanceNorm2d(CHANNELS, affine=True, track_running_stats=True))

    def forward(self, x):
        out = self.norm2(self.conv(F.silu(self.norm1(x))))
        out += x
        out = F.relu(out)
        return out + self.tail(out)


def test_a_block(target):
    stock, fused = twins(Block())
    assert fusions(fused, batch()) == ["silu", "add+relu", "add"]
    target.calls.clear()
    assert_same_step(stock, fused, batch())
    target.assert_ran(*["group_norm"] * 3, *["group_norm_backward"] * 3 * (target.name != "torch"))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("hook_in", ["neither pass", "the first pass", "the second pass"])
def test_a_checkpoint_on_triton_whose_passes_fuse_differently(hook_in, layout):
    stock, fused = twins(Block())
    x = batch(layout=layout)

    def call(x):
        def hook():
            return nn.modules.module.register_module_forward_hook(lambda *_: None)

        handles = [hook()] if hook_in == "the first pass" else []
        y = checkpoint(fused, x, use_reentrant=False)
        while handles:
            handles.pop().remove()
        if hook_in == "the second pass":
            later.append(hook())
        return y

    later = []
    try:
        # An early stop would end stock's second pass before it updates the running statistics again.
        with activate("triton"), set_checkpoint_early_stop(False):
            expected = step(stock, x, lambda x: checkpoint(stock, x, use_reentrant=False))
            actual = step(fused, x, call)
    finally:
        for handle in later:
            handle.remove()
    torch.testing.assert_close(actual, expected)


def test_on_triton_a_residual_may_be_overwritten_where_relu_is_recomputed():
    class Overwrites(Block):
        def forward(self, x):
            skip = x * 2
            out = F.relu(self.norm1(x) + skip)
            skip += out
            return skip

    stock, fused = twins(Overwrites())
    with activate("triton"):
        x = batch(layout="nhwc")
        assert fusions(fused, x) == ["add+relu"]
        torch.testing.assert_close(step(fused, x), step(stock, x))


def test_the_steps_that_only_a_batch_norm_takes_run_separately():
    ops = pytest.importorskip("torchvision").ops
    layers = []
    for follower in (nn.MaxPool2d(2), ops.SqueezeExcitation(CHANNELS, 2), ops.StochasticDepth(0.5, "row")):
        layers += [nn.GroupNorm(2, CHANNELS), nn.ReLU(), follower]
    stock, fused = twins(nn.Sequential(*layers))
    with activate("torch"):
        rows = [row for row in gpu_nn2d.explain(fused, batch()) if row.kind == "GroupNorm"]
        assert_same_step(stock, fused, batch())
    assert [row.fused for row in rows] == [("relu",)] * 3
    assert [row.reason.partition(";")[0] for row in rows] == [
        f"missed {step} (only a batch norm can fuse that)" for step in ("max_pool", "squeeze_excite", "scale")
    ]


def test_one_image_runs_unfused():
    stock, fused = twins(nn.Sequential(nn.InstanceNorm2d(CHANNELS), nn.ReLU()))
    with activate("torch"):
        assert fusions(fused, batch()[0]) == [""]
        assert_same_step(stock, fused, batch()[0])


@pytest.mark.parametrize("layer", [nn.GroupNorm(2, CHANNELS), nn.InstanceNorm2d(CHANNELS)], ids=str)
@pytest.mark.parametrize("home", [F, torch])
def test_a_layer_whose_function_has_been_patched_stays_stock(monkeypatch, layer, home):
    monkeypatch.setattr(home, "group_norm" if isinstance(layer, nn.GroupNorm) else "instance_norm", print)
    assert type(gpu_nn2d.fuse(copy.deepcopy(layer))) is type(layer)


def timms_layers():
    layers = pytest.importorskip("timm.layers")
    return nn.Sequential(
        layers.GroupNormAct(CHANNELS, 2, act_layer=nn.SiLU),
        layers.norm_act.GroupNorm1Act(CHANNELS, apply_act=False),
        layers.GroupNorm(CHANNELS, 2),
        nn.GELU(),
        layers.GroupNorm1(CHANNELS),
    )


@pytest.mark.parametrize(
    ("change", "expected"), [(gpu_nn2d.fuse, ["silu", "", "gelu", ""]), (gpu_nn2d.convert, [""] * 4)]
)
def test_timms_layers(change, expected):
    stock, ours = twins(timms_layers(), change=change)
    with activate("torch") as target:
        assert_same_step(stock, pickle.loads(pickle.dumps(ours)), batch())
        target.assert_ran(*["group_norm"] * 4)
        assert fusions(ours, batch()) == expected
    assert repr(ours) == repr(stock)
    assert_same_step(stock, torchscript.script(copy.deepcopy(ours)), batch())
    before = description(stock)
    assert description(gpu_nn2d.revert(change(stock, keep_dtype=True, keep_layout=True))) == before


@pytest.mark.parametrize("fast_norm", [False, True])
def test_timms_fast_norm_stays_in_half_on_triton(fast_norm):
    layer = timms_layers()[0]
    layer._fast_norm = fast_norm
    _, fused = twins(layer, torch.float32)
    fused.keep_dtype = fast_norm  # which must not bring float32 input back to float32
    with activate("triton") as target, target.autocast():
        assert fused(batch(dtype=torch.bfloat16)).dtype == (torch.bfloat16 if fast_norm else torch.float32)
        target.assert_ran("group_norm")
        if fast_norm:
            assert fused(batch(dtype=torch.float32)).dtype == torch.bfloat16


def test_timms_older_spelling_of_fast_norm():
    stock, fused = twins(timms_layers()[2])
    fused.fast_norm = vars(fused).pop("_fast_norm")
    with activate("torch"):
        assert_same_step(stock, fused, batch())


def test_fx_traces_other_libraries_layers_with_keep_dtype():
    model = timms_layers().append(frozen()(CHANNELS))
    stock, ours = twins(model, change=lambda model: gpu_nn2d.convert(model, keep_dtype=True))
    x = batch()
    torch.testing.assert_close(torch.fx.symbolic_trace(ours)(x), stock(x))


def diffusers_vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    model = pytest.importorskip("diffusers").AutoencoderKL(
        block_out_channels=(4, 8), norm_num_groups=2, **blocks
    )
    return model, lambda model, x: model(x).sample


def diffusers_unet():
    model = pytest.importorskip("diffusers").UNet2DModel(
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
    )
    return model, lambda model, x: model(x, 7).sample


# Counted from each architecture: two in a residual block and one at an end take SiLU. Attention's takes none.
@pytest.mark.parametrize(
    ("build", "expected"), [(diffusers_vae, {"silu": 22, "": 2}), (diffusers_unet, {"silu": 17, "": 4})]
)
def test_diffusers_models_fuse_at_every_site(build, expected):
    model, call = build()
    stock, fused = twins(model)
    x = batch((2, 3, 8, 8))
    with activate("torch"):
        found = fusions(fused, x, *([7] if build is diffusers_unet else []))
        results = [step(each, x, lambda x, each=each: call(each, x)) for each in (fused, stock)]
    assert collections.Counter(found) == expected
    torch.testing.assert_close(*results)
