from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

import gpu_nn2d
from perf.__main__ import main
from perf.audit.traffic import TorchOps
from perf.common import like_cuda
from perf.networks import NETWORKS
from perf.traffic import count, models, records, run

pytestmark = pytest.mark.offline

SHAPE = (64, 64, 56, 56)
X = 2 * torch.Size(SHAPE).numel()  # the bytes of a bfloat16 tensor of that shape


class Block(nn.Module):
    """A convolution and a batch norm, which `tail(block, x)` may call on the convolution's result."""

    def __init__(self, tail):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(64, 64, 1, device="meta"), nn.BatchNorm2d(64, device="meta")
        self.tail = tail

    def forward(self, images):
        return self.tail(self, self.conv(images))


def multiples(model, layout="nhwc", casts=3):
    """Return the bytes of each op in units of X, without the ops on parameters.

    The casts must come to `casts`. That of the float32 images alone is 3X.
    """
    totals = Counter()
    for move in count.step(model, SHAPE, layout):
        totals["ours" if move.is_ours else move.op] += move.bytes
    assert round(totals.pop("_to_copy") / X, 1) == casts
    return {op: size for op, total in totals.items() if (size := round(total / X, 1))}


def residual_tail(block, x):
    y = block.bn(x)
    y += x
    return F.relu(y, inplace=True)


def test_a_residual_block_is_counted_as_by_hand():
    block = Block(residual_tail)
    norm = {"native_batch_norm": 3, "native_batch_norm_backward": 5}
    # `add` is autograd's sum of the two gradients of x.
    assert multiples(block) == {**norm, "add_": 3, "relu_": 2, "threshold_backward": 3, "add": 3}
    # Here the residual is the input, which a launch reads only once. So forward moves 3X and not 4X.
    assert multiples(gpu_nn2d.fuse(block)) == {"ours": pytest.approx(3 + 6 + 2 / 16, abs=0.1), "add": 3}


def test_a_group_norm_between_convolutions_is_counted_as_by_hand():
    def conv():
        return nn.Conv2d(64, 64, 1, device="meta")

    model = nn.Sequential(conv(), nn.GroupNorm(32, 64, device="meta"), nn.SiLU(), conv())
    # Stock casts to float32 and back, in each direction. Between the casts, each tensor is 2X.
    stock = {"native_group_norm": 6, "silu": 4, "silu_backward": 6, "native_group_norm_backward": 10}
    assert multiples(model, "nchw", casts=3 + 4 * 3) == stock
    # In channels_last, the convolutions also copy the norm's result twice, and its gradient once.
    counted = multiples(model, casts=3 + 4 * 3)
    assert (counted["copy for convolution"], counted["copy for convolution_backward"]) == (2, 2 + 2)
    gpu_nn2d.fuse(model, keep_dtype=True, keep_layout=True)
    assert multiples(model) == {"ours": pytest.approx(3 + 5, abs=0.1)}


def test_the_loss_reads_one_class_of_each_pixel_and_its_gradient_is_zero_filled():
    labels = torch.empty(SHAPE[:1] + SHAPE[2:], dtype=torch.int64, device="meta")
    counted = multiples(Block(lambda block, x: F.cross_entropy(x, labels)), "nchw", casts=3 + 2 * 3)
    per_pixel = round((8 + 4) / (64 * 2), 1)  # a label and one float32 score, for 64 classes
    assert counted == {
        "_log_softmax": 2,
        "nll_loss2d_forward": per_pixel,
        "nll_loss2d_backward": 2 + per_pixel,
        "_log_softmax_backward_data": 3,
    }


def test_a_padding_gradient_is_zero_filled_and_its_input_is_not_read():
    counted = multiples(Block(lambda block, x: F.pad(x, (0, 0, 28, 28), "reflect")), "nchw")
    assert counted == {"reflection_pad2d": 1 + 2, "reflection_pad2d_backward": 2 + 1 + 1}


def test_views_are_free_and_a_broadcast_counts_its_storage():
    def gated(block, x):
        z = F.silu(block.bn(x))
        return (z * F.adaptive_avg_pool2d(z, 1).sigmoid()).permute(0, 2, 3, 1)

    counted = multiples(Block(gated))
    assert (counted["mean"], counted["mul"], sum(counted.values())) == (1, 2 + 2 + 3, 26)


def test_both_passes_of_an_op_are_put_down_to_the_line_of_the_model():
    sites = {move.op: move.site for move in count.step(Block(residual_tail), SHAPE, "nchw")}
    line = residual_tail.__code__.co_firstlineno + 3
    assert sites["relu_"] == sites["threshold_backward"] == f"perf/test_traffic.py:{line}"


def every_rule_of_autocast(device):
    """Run ops that autocast sends to half, to float32 and to their widest input, and some that it ignores."""
    x = torch.empty(2, 8, 16, 16, device=device)
    conv = nn.Conv2d(8, 8, 1, device=device)
    with TorchOps() as mode:
        y = conv(conv(x))
        F.interpolate(y, scale_factor=2, mode="bilinear")
        F.layer_norm(y, (16,)), y.softmax(1), y.sum(1), y.mean(1), y.exp(), y * x, y @ x
        torch.addcmul(y, y, x), F.prelu(y, conv.bias), F.dropout(y), F.dropout(y, 0.0)
    # A fake tensor is asked for its device through an op. The order of an op's casts is the C++ compiler's.
    return sorted(op for op in mode.ops if op.name != "device")


def test_meta_tensors_run_what_cuda_tensors_do_under_autocast():
    with like_cuda.autocast():
        imitated = every_rule_of_autocast("meta")
        with torch._C._ExcludeDispatchKeyGuard(like_cuda._KEYS), FakeTensorMode():
            real = every_rule_of_autocast("cuda")
    assert imitated == real
    assert not torch.is_autocast_enabled("cuda")
    assert every_rule_of_autocast("meta") != real


def test_attention_goes_with_the_convolutions():
    counted = multiples(Block(lambda block, x: F.scaled_dot_product_attention(x, x, x)))
    assert counted.keys() == {"add", "copy for convolution_backward"}


def test_a_detector_is_built_for_fine_tuning_without_a_download():
    torchvision = pytest.importorskip("torchvision")
    model, _, part = models.build("maskrcnn_resnet50_fpn")
    body = model.backbone.body
    assert type(body.bn1) is torchvision.ops.FrozenBatchNorm2d and "not the proposals" in part
    assert [stage[0].conv1.weight.requires_grad for stage in (body.layer1, body.layer2)] == [False, True]


@pytest.mark.parametrize(
    ("name", "millions", "classes"),
    [("yolo", 11.2, 64 + 80), ("unet", 31.0, 2), ("cyclegan", 11.4, 3), ("vae", 83.7, 3), ("ddpm", 113.7, 3)],
)
def test_our_own_models_have_the_published_sizes(name, millions, classes):
    pytest.importorskip(NETWORKS[name].library)
    model, shape, _ = models.build(name)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions
    outputs = tree_leaves(model(torch.empty(shape, device="meta")))
    assert {output.shape[1] for output in outputs} == {classes}


def test_keep_dtype_is_counted_as_a_form_of_its_own():
    pytest.importorskip("torchvision")
    step, moves = run.measure("retinanet_resnet50_fpn")
    assert step.removed(keep_dtype=True) > 0.7 > step.removed() > 0.4
    assert [any(move.is_ours for move in own) for own in moves.values()] == [False, True, True, True]


def test_a_generator_is_counted_in_both_layouts_and_meets_its_target(tmp_path):
    assert main(["traffic", "cyclegan", "--update", "--results", str(tmp_path)]) == 0
    nchw, nhwc = records.read(tmp_path / records.FILE_NAME)
    assert (nchw.layout, nhwc.layout) == ("nchw", "nhwc") and min(nchw.removed(), nhwc.removed()) >= 0.25
    assert nchw.keep_both_bytes == nchw.fused_bytes and nhwc.keep_both_bytes < nhwc.fused_bytes


def test_a_segmenters_loss_is_counted_and_converted():
    pytest.importorskip("torchvision")
    moves = run.measure("loss/lraspp_mobilenet_v3_large", (2, 3, 64, 64)).moves
    stock, fused = ({move.op.partition(".")[0] for move in moves[form]} for form in (run.STOCK, run.FUSED))
    assert "nll_loss2d_forward" in stock - fused and "cross_entropy" in fused - stock


def test_a_model_of_timm_takes_arguments():
    pytest.importorskip("timm")
    model, shape, _ = models.build("timm/resnet10t:drop_path_rate=0.1,num_classes=7")
    assert (model.layer4[0].drop_path.drop_prob, model.num_classes) == (pytest.approx(0.1), 7)
    assert shape == (128, 3, 176, 176)


def test_the_command_prints_a_breakdown_and_stores_only_on_request(stored, capsys):
    pytest.importorskip("torchvision")
    path, before = stored / records.FILE_NAME, records.read(stored / records.FILE_NAME)
    command = ["traffic", "resnet18", "--shape", "8", "3", "64", "64", "--results", str(stored)]
    assert main([*command, "--breakdown"]) == 0
    printed = capsys.readouterr().out
    assert "| resnet18 | 8x3x64x64 nhwc |" in printed and "| threshold_backward " in printed
    assert "| models/resnet.py:" in printed and records.read(path) == before
    assert main([*command, "--update"]) == 0
    *kept, added = records.read(path)
    assert kept == before and added.model == "resnet18" and 0 < added.fused_bytes < added.stock_bytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no_such_net"], "cannot build no_such_net"),
        (["keras/resnet50"], "names no library"),
        (["loss/resnet50"], "not one of torchvision's segmenters"),
        (["unet:classes"], "no list of arguments"),
        (["unet", "--shape", "1", "5", "32", "32"], "does not run on a meta tensor of 1x5x32x32"),
        (["unet", "--shape", "0", "3", "32", "32"], "at least 1"),
    ],
)
def test_a_bad_model_is_named(arguments, message, capsys):
    pytest.importorskip("torchvision")
    assert main(["traffic", *arguments]) == 2
    assert message in capsys.readouterr().err
