from dataclasses import replace

import pytest

from perf import workloads
from perf.common.errors import UsageError
from perf.workloads import layers


@pytest.mark.parametrize(
    ("training", "activation", "residual", "forward", "backward"),
    [
        (False, "relu", False, 2, 3),
        (False, "relu", True, 3 + 1 / 16, 4 + 1 / 16),
        (True, "silu", False, 3, 5),
        (True, "relu", True, 4 + 1 / 16, 6 + 1 / 16),
        (True, None, True, 4, 5),
        (True, "gelu", True, 4, 7),
    ],
)
def test_batch_norm_floors(known, training, activation, residual, forward, backward):
    workload = replace(known["bn_r50_stem"], training=training, activation=activation, residual=residual)
    floors = [workload.floor_bytes("float16", direction) for direction in workloads.DIRECTIONS]
    assert floors == [multiple * workload.input_bytes("float16") for multiple in (forward, backward)]


@pytest.mark.parametrize(
    ("name", "multiples"),
    [
        ("lrn_alexnet1", [2, 3]),
        ("softmax_c2", [2, 3]),
        ("pad_siam_zero", [2, 2]),
        ("pool_gan_256", [17 / 16] * 2),
        ("bn_drop_r50_tail", [4 + 1 / 16, 6 + 1 / 16]),
        ("bn_drop_effb0", [4, 5]),
        ("bn_prelu", [3, 5]),
        ("bn_1d_pointnet", [3, 5]),
        ("bn_yolo_silu_add", [4, 5]),
        ("bn_se_effb0", [4, 5]),
        ("bn_se_r50_tail", [4 + 1 / 16, 6 + 1 / 16]),
        # A pooled output is a quarter of the input, and its indices are an eighth.
        ("bn_pool_r50_stem", [2 + 1 / 4 + 1 / 8, 3 + 2 / 4 + 2 / 8]),
        # A frozen layer's output and residual are float32, which doubles them.
        ("bn_frozen_tail", [1 + 2 + 2 + 1 / 16] * 2),
        ("bn_pool_frozen_stem", [1 + 2 / 4 + 1 / 8] * 2),
        ("in_dynunet", [3, 5]),
        ("gn_vae_keep", [3, 5]),
        # Under autocast, so are a group norm's.
        ("gn_vae_1024", [2 + 2, 2 * (1 + 2) + 1]),
        ("gn_r50_tail", [2 + 2 + 2 + 1 / 16, 2 * (1 + 2) + 1 + 2 + 1 / 16]),
        # A pixel's four logits have 8 bytes. Its label has as many.
        ("ce_c4_weighted", [1 + 1, 2 + 1]),
    ],
)
def test_other_floors(known, name, multiples):
    floors = [known[name].floor_bytes("float16", direction) for direction in workloads.DIRECTIONS]
    assert floors == [multiple * known[name].input_bytes("float16") for multiple in multiples]


def test_every_workload_shrinks_to_a_layer_of_the_stated_output_shape(known):
    assert len(known) == len(workloads.load())
    for workload in known.values():
        small = workload.shrunk()
        function, _ = layers.stock(small, "cpu")
        dtype = "bfloat16" if workload.is_norm or workload.is_loss else "float32"
        output = function(*layers.empty_inputs(small, "nhwc", dtype, "cpu"))
        stock_dtype = replace(small, keep_dtype=False).output_dtype(dtype)
        assert (output.shape, output.dtype) == (small.output_shape, stock_dtype)
        assert small.group == workload.group


def test_patterns_select_names_and_a_typo_is_named():
    assert workloads.matching(["b*", "a"], ["a", "ab", "bc"]) == ["a", "bc"]
    with pytest.raises(UsageError, match="no workload matches 'x'"):
        workloads.matching(["a", "x"], ["a"])
