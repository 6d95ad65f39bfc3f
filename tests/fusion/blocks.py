"""Many ways to write a block's `forward`, each with what it must fuse."""

import functools
import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.fusion.models import CHANNELS, conv

CASES = {}


def fuses(*expected):
    """Register a `forward`, with what each of its batch norm calls fuses."""

    def register(forward):
        CASES[forward.__name__] = forward, list(expected)

    return register


def block(forward):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.bn, self.bn2 = conv(), nn.BatchNorm2d(CHANNELS), nn.BatchNorm2d(CHANNELS)
            self.relu, self.empty, self.drop = nn.ReLU(inplace=True), nn.Sequential(), nn.Dropout(0.0)
            self.layers = nn.ModuleList([conv(), nn.BatchNorm2d(CHANNELS), nn.Identity(), nn.GELU()])
            self.named = nn.ModuleDict({"norm": nn.BatchNorm2d(CHANNELS), "act": nn.ReLU6()})
            self.prelu, self.pool = nn.PReLU(CHANNELS), nn.MaxPool2d(3, 2, 1)
            self.seen, self.calls, self.option = [], 0, None

        def helper(self, x):
            return self.bn(self.conv(x))

        @property
        def counted(self):
            self.calls += 1
            return self.relu

    Block.forward = forward
    return Block()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@fuses("add+relu")
def statements(self, x):
    out = self.conv(x)
    out = self.bn(out)
    out += x
    out = self.relu(out)
    return out


@fuses("add+silu")
def one_expression(self, x):
    return F.silu(x + self.bn(self.conv(x)), inplace=True)


@fuses("add+leaky_relu")
def functions(self, x):
    return torch.nn.functional.leaky_relu(torch.add(self.bn(x), x), 0.3)


@fuses("add+relu")
def methods(self, x):
    out = self.bn(x)
    out.add_(x)
    return out.relu_()


@fuses("gelu_tanh", "hardswish")
def keywords(self, x):
    return F.hardswish(self.bn2(input=F.gelu(self.bn(x), approximate="tanh")))


@fuses("add")
def two_adds(self, x):
    return F.relu(self.bn(x) + x + x)


@fuses("relu+add")
def add_after_activation(self, x):
    return torch.relu(self.bn(x)) + x


@fuses("mish+add")
def in_place_add_after_activation(self, x):
    out = F.mish(self.bn(x), inplace=True)
    out += x
    return out


@fuses("silu+add")
def slice_added_on_the_left(self, x):
    _, half = torch.cat([x, x.sin()], 1).chunk(2, 1)
    return half + F.silu(self.bn(x))


@fuses("silu")
def transpose_added_on_the_left(self, x):
    other = x.transpose(2, 3).contiguous().transpose(2, 3)
    return other + F.silu(self.bn(x))


@fuses("silu+add")
def activation_on_both_sides_of_the_add(self, x):
    return F.relu(F.silu(self.bn(x)) + x)


@fuses("relu")
def activated_result_used_after_the_add(self, x):
    out = self.relu(self.bn(x))
    return (out + x) * out


@fuses("silu")
def alias_used_after_an_add_that_comes_last(self, x):
    out = F.silu(self.bn(x))
    alias = out
    out += x
    return alias


@fuses("silu", "gelu+add")
def two_activated_branches_in_place(self, x):
    out = F.silu(self.bn(x))
    out += F.gelu(self.bn2(x))
    return out


@fuses("add+prelu")
def prelu_of_the_sum(self, x):
    return self.prelu(self.bn(x) + x)


@fuses("prelu+add")
def prelu_as_a_function(self, x):
    return F.prelu(self.bn(x), self.prelu.weight) + x


@fuses("")
def prelu_with_a_strided_weight(self, x):
    weight = self.prelu.weight.repeat(2)[::2]
    return F.prelu(self.bn(x), weight)


@fuses("relu+max_pool")
def stem(self, x):
    out = self.relu(self.bn(x))
    return self.pool(out)


@fuses("relu+max_pool")
def stem_as_functions(self, x):
    return F.max_pool2d(F.relu_(self.bn(x)), kernel_size=(2, 2), ceil_mode=True)


@fuses("relu")
def skip_connection_beside_the_pool(self, x):
    out = self.relu(self.bn(x))
    return self.pool(out) * out.mean()


@fuses("relu")
def pool_with_indices(self, x):
    return F.max_pool2d(self.relu(self.bn(x)), 2, return_indices=True)[0]


@fuses("relu")
def dilated_pool(self, x):
    return F.max_pool2d(self.relu(self.bn(x)), 2, dilation=2)


@fuses("add+relu")
def pool_after_an_add(self, x):
    return self.pool(self.relu(self.bn(x) + x))


@fuses("add+relu")
def through_a_method(self, x):
    return self.relu(self.helper(x) + x)


@fuses("add+relu")
def past_modules_that_do_nothing(self, x):
    out = self.drop(self.bn(x))
    out += self.empty(x)
    return self.relu(out)


@fuses("relu")
def past_conditions(self, x):
    out = self.bn(x)
    if self.option is not None or self.calls > 0 or not self.relu:
        out = out * 2
    return self.relu(out)


@fuses("gelu")
def in_a_loop(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


@fuses("gelu")
def in_a_counted_loop(self, x):
    for index, layer in enumerate(self.layers):
        x = layer(x)
        if index == 0:
            x = x * 2
    return x


@fuses("gelu", "relu6")
def by_subscript(self, x):
    return self.named["act"](self.named["norm"](self.layers[-1](self.layers[1](x))))


@fuses("relu", "relu")
def one_layer_twice(self, x):
    for _ in range(2):
        x = self.relu(self.bn(self.conv(x)))
    return x


@fuses("relu")
def in_a_closure(self, x):
    return torch.cat([self.relu(self.bn(part)) for part in [x]])


@fuses("relu")
def inside_a_with_block(self, x):
    with torch.enable_grad():
        x = self.bn(x)
        x = self.relu(x)
    return x


@fuses("", "add+relu")
def two_branches(self, x):
    return self.relu(self.bn(x) + self.bn2(self.conv(x)))


@fuses("", "add+relu")
def two_branches_in_place(self, x):
    out = self.bn(x)
    out += self.bn2(self.conv(x))
    return self.relu(out)


@fuses("", "add")
def one_layer_on_both_branches(self, x):
    out = self.bn(x)
    shortcut = self.bn(self.conv(x))
    out += shortcut
    return out


@fuses("", "add+relu")
def optional_shortcut(self, x):
    """As in MONAI's UnetResBlock."""
    out = self.bn(x)
    if hasattr(self, "conv"):
        x = self.conv(x)
    if hasattr(self, "bn2"):
        x = self.bn2(x)
    out += x
    return self.relu(out)


@fuses("add+relu")
def absent_shortcut(self, x):
    out = self.bn(x)
    if hasattr(self, "projection"):
        x = self.projection(x)
    out += x
    return self.relu(out)


@fuses("", "")
def used_on_one_path_to_the_add(self, x):
    out = self.bn(x)
    x = self.conv(x)
    if self.training:
        self.seen.append(out)
    out += self.bn2(x)
    return out + self.seen.pop() if self.seen else out


@fuses("relu")
def python_random(self, x):
    scale = random.random()
    return self.relu(self.bn(x)) * scale


@fuses("")
def random_choice_of_activation(self, x):
    out = self.bn(x)
    return self.relu(out) if random.random() < 0.5 else out.tanh()


@fuses("")
def appended(self, x):
    out = self.bn(x)
    self.seen.append(out)
    return F.relu(out) + self.seen.pop()


@fuses("")
def instance_test(self, x):
    out = self.bn(x)
    return self.relu(out) if isinstance(out, torch.Tensor) and type(out) is torch.Tensor else x


@fuses("")
def grad_mode_test(self, x):
    out = self.bn(x)
    return self.relu(out) if torch.is_grad_enabled() else out


@fuses("")
def grad_mode_change(self, x):
    out = self.bn(x)
    with torch.no_grad():
        gate = F.relu(out)
    return gate * x


@fuses("")
def input_changed_before_the_add(self, x):
    with torch.no_grad():
        hidden = self.conv(x)
        out = self.bn(hidden)
        hidden.mul_(3)
        out += hidden
    return self.relu(out) * x


@fuses("")
def input_changed_by_the_shortcut(self, x):
    with torch.no_grad():
        hidden = self.conv(x)
        out = self.bn(hidden)
        out += self.relu(hidden)
    return out * x


@fuses("")
def statistics_read_before_the_add(self, x):
    out = self.bn(x)
    out += self.bn.running_mean.view(-1, 1, 1)
    return self.relu(out)


@fuses("")
def intermediate_used_twice(self, x):
    out = self.bn(x)
    return F.relu(out) * out


@fuses("add")
def sum_used_twice(self, x):
    out = self.bn(x) + x
    return F.relu(out) * out


@fuses("")
def intermediate_used_after_the_add(self, x):
    out = self.bn(x)
    return F.relu(out + x) * out


@fuses("")
def added_to_itself(self, x):
    out = self.bn(x)
    return F.relu(out + out)


@fuses("")
def alias_used_after_in_place(self, x):
    out = self.bn(x)
    alias = out
    out += x
    out = self.relu(out)
    return alias * 2


@fuses("", "")
def alias_used_after_two_branches(self, x):
    out = self.bn(x)
    alias = out
    out += self.bn2(x)
    return alias


@fuses("")
def result_of_in_place_dropped(self, x):
    out = self.bn(x)
    self.relu(out)
    return out


@fuses("")
def added_into_the_input(self, x):
    total = x * 2
    view = total[:]
    total += self.bn(x)
    return view


@fuses("", "")
def used_by_the_next_iteration(self, x):
    out = x
    for _ in range(2):
        x = x + out
        out = self.bn(x)
        x = F.relu(out)
    return x


@fuses("")
def used_by_a_handler(self, x):
    try:
        out = self.bn(x)
        return F.relu(out).view(7, 11)
    except RuntimeError:
        return out


@fuses("")
def used_by_a_handler_of_the_shortcut(self, x):
    try:
        out = self.bn(x)
        out += x.view(7, 11)
    except RuntimeError:
        return out


@fuses("relu")
def inside_a_try_block(self, x):
    try:
        out = self.bn(x)
        out = self.relu(out)
    except ValueError:
        out = x
    return out


@fuses("")
def before_a_try_block(self, x):
    out = self.bn(x)
    try:
        return self.relu(out)
    except ValueError:
        return x


@fuses("")
def captured_by_a_closure(self, x):
    out = self.bn(x)
    return F.relu(out) * (lambda: out)()


@fuses("")
def read_through_locals(self, x):
    out = self.bn(x)
    return F.relu(out) * locals()["out"]


@fuses("")
def result_discarded(self, x):
    self.bn(x)
    return F.relu(x)


@fuses("")
def called_by_c_code(self, x):
    return F.relu(sum(map(self.bn, [x])))


@fuses("")
def called_through_partial(self, x):
    return F.relu(functools.partial(self.bn)(x))


@fuses("")
def a_function_of_the_users(self, x):
    def adds(left, right):
        return left * right.shape[0]

    return adds(x, self.bn(x))


@fuses("")
def custom_autograd_function(self, x):
    return Doubled.apply(self.bn(x))


@fuses("")
def property_with_an_effect(self, x):
    out = self.bn(x)
    return self.counted(out) * self.calls


@fuses("")
def another_clamp(self, x):
    return F.hardtanh(self.bn(x), -0.5, 0.5)


@fuses("")
def scaled_add(self, x):
    return F.relu(torch.add(self.bn(x), x, alpha=2))


@fuses("")
def scalar_add(self, x):
    return F.relu(self.bn(x) + 1)


@fuses("")
def broadcast_add(self, x):
    pooled = x.mean((2, 3), keepdim=True)
    out = self.bn(x)
    out.add_(pooled)
    return self.relu(out)


@fuses("")
def add_that_takes_the_other_layout(self, x):
    other = x.contiguous(memory_format=torch.channels_last)
    return self.relu(other + self.bn(x))


@fuses("add+relu")
def add_that_keeps_the_layout(self, x):
    other = x.contiguous(memory_format=torch.channels_last)
    return self.relu(self.bn(x) + other)
