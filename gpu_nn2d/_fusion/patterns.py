"""The table of everything that may be handed a deferred norm.

Both halves of fusion read it. The look-ahead asks whether the function or module that is about to be called
is in the table. The stand-in, when that call arrives, asks which of the kernels' activations it amounts to.
To fuse another spelling of an op, add it to that op's row. For a new activation, see `../_activation.py`.

The look-ahead does not read the code of drop path or of a squeeze-excite. Their rows list modules that are
known to do nothing with their input but what `Deferred` handles: ask for its shape, average its planes, and
multiply it once.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._activation import Activation
from .._originals import Originals, is_original
from .steps import Role


@dataclass(frozen=True, slots=True)
class KnownModule:
    """A module class, known by where its `forward` is defined.

    So no library has to be imported to recognise it, and a subclass counts unless it overrides `forward`.
    """

    path: str
    # The global that `forward` uses, such as the `F` of `F.relu(input)`. A tool may have replaced it.
    via: str | None = "F"
    only_if: Callable[[Any], bool] | None = None  # asked of the instance
    calls_children: bool = False  # If so, all of them must be pass-throughs too.


@dataclass(frozen=True, slots=True)
class Pattern:
    role: Role
    functions: tuple[Any, ...] = ()
    methods: tuple[str, ...] = ()  # of a tensor, as in `out.relu()`
    modules: tuple[KnownModule, ...] = ()
    in_place: tuple[Any, ...] = ()  # the functions and methods that always write into their first argument
    # What these modules call with the stand-in while they drop nothing. Each takes `p` and `training`.
    dropouts: tuple[Any, ...] = ()
    # Every spelling of the op, and the functions beneath them. If one has been replaced, it is not fused.
    originals: Originals | None = None
    # Takes the function's arguments after the tensor. It returns None if no kernel computes that.
    activation: Callable[..., Activation | None] | None = None

    def callables(self) -> tuple[Any, ...]:
        return *self.functions, *(getattr(Tensor, name) for name in self.methods)


def _always(name: str) -> Callable[..., Activation]:
    activation = Activation(name)
    return lambda inplace=False: activation


_GELUS = {"none": Activation("gelu"), "tanh": Activation("gelu_tanh")}


def _leaky_relu(negative_slope: Any = 0.01, inplace: bool = False) -> Activation | None:
    return Activation("leaky_relu", float(negative_slope)) if type(negative_slope) in (int, float) else None


def _hardtanh(min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Activation | None:
    return Activation("relu6") if (min_val, max_val) == (0, 6) else None


def _is_inactive(rate: str) -> Callable[[Any], bool]:
    """Return the test of whether a dropout-like module, with its rate in this attribute, drops nothing."""
    return lambda module: not (module.training and getattr(module, rate))


def _pools_with(module: Any, name: str) -> bool:
    """Whether this child, which gets the stand-in, is still the usual pooling layer."""
    return name not in module.__dict__ and isinstance(module._modules.get(name), nn.AdaptiveAvgPool2d)


def _has_torchvisions_gate(module: Any) -> bool:
    is_own = "_scale" not in module.__dict__ and is_original(type(module)._scale, "_scale", "torchvision")
    return is_own and _pools_with(module, "avgpool")


def _only_averages(module: Any) -> bool:
    return not module.add_maxpool


_STOCHASTIC_DEPTH, _DROP_PATH = (
    "torchvision.ops.stochastic_depth.StochasticDepth",
    "timm.layers.drop.DropPath",
)


_RELU6_ORIGINALS = Originals(
    "nn.functional.relu6 _C._nn.relu6 _C._nn.relu6_ nn.functional.hardtanh _C._nn.hardtanh _C._nn.hardtanh_"
)

PATTERNS = (
    Pattern(
        Role.ADD,
        functions=(torch.add, Tensor.__add__, operator.add),
        methods=("add", "add_"),
        in_place=(Tensor.add_, operator.iadd),
        originals=Originals("add Tensor.add Tensor.add_ Tensor.__add__ Tensor.__radd__ Tensor.__iadd__"),
    ),
    Pattern(
        Role.ACTIVATION,
        activation=_always("relu"),
        functions=(F.relu, torch.relu, torch.relu_),
        methods=("relu", "relu_"),
        in_place=(torch.relu_, Tensor.relu_),
        modules=(KnownModule("torch.nn.modules.activation.ReLU"),),
        originals=Originals("nn.functional.relu relu relu_ Tensor.relu Tensor.relu_"),
    ),
    Pattern(Role.ACTIVATION, activation=_always("relu6"), functions=(F.relu6,), originals=_RELU6_ORIGINALS),
    Pattern(
        Role.ACTIVATION,
        activation=_hardtanh,
        functions=(F.hardtanh,),
        modules=(KnownModule("torch.nn.modules.activation.Hardtanh"),),  # the base class of nn.ReLU6
        originals=_RELU6_ORIGINALS,
    ),
    Pattern(
        Role.ACTIVATION,
        activation=_leaky_relu,
        functions=(F.leaky_relu,),
        modules=(KnownModule("torch.nn.modules.activation.LeakyReLU"),),
        originals=Originals("nn.functional.leaky_relu _C._nn.leaky_relu _C._nn.leaky_relu_"),
    ),
    Pattern(
        Role.ACTIVATION,
        activation=_always("silu"),
        functions=(F.silu,),
        modules=(
            KnownModule("torch.nn.modules.activation.SiLU"),
            KnownModule("transformers.activations.SiLUActivation", via="nn"),
        ),
        originals=Originals("nn.functional.silu _C._nn.silu _C._nn.silu_"),
    ),
    Pattern(
        Role.ACTIVATION,
        activation=_always("hardswish"),
        functions=(F.hardswish,),
        modules=(KnownModule("torch.nn.modules.activation.Hardswish"),),
        originals=Originals("nn.functional.hardswish _C._nn.hardswish _C._nn.hardswish_"),
    ),
    Pattern(
        Role.ACTIVATION,
        activation=lambda approximate="none": _GELUS.get(approximate),
        functions=(F.gelu,),
        modules=(
            KnownModule("torch.nn.modules.activation.GELU"),
            KnownModule("timm.layers.activations.GELU"),
            KnownModule("timm.layers.activations.GELUTanh"),
            KnownModule(
                "transformers.activations.GELUActivation",
                via=None,
                only_if=lambda module: module.act is F.gelu,
            ),
        ),
        originals=Originals("nn.functional.gelu _C._nn.gelu"),
    ),
    Pattern(
        Role.ACTIVATION,
        activation=_always("mish"),
        functions=(F.mish,),
        modules=(
            KnownModule("torch.nn.modules.activation.Mish"),
            KnownModule(
                "transformers.activations.MishActivation",
                via=None,
                only_if=lambda module: module.act is F.mish,
            ),
        ),
        originals=Originals("nn.functional.mish _C._nn.mish _C._nn.mish_"),
    ),
    Pattern(
        Role.ACTIVATION,
        activation=lambda weight: Activation("prelu", slopes=weight),
        functions=(F.prelu,),
        modules=(
            # Reading a parametrised weight would run other code.
            KnownModule("torch.nn.modules.activation.PReLU", only_if=lambda module: not module._modules),
            KnownModule("timm.layers.activations.PReLU", only_if=lambda module: not module._modules),
        ),
        originals=Originals("nn.functional.prelu prelu"),
    ),
    Pattern(
        Role.MAX_POOL,
        functions=(F.max_pool2d, torch.max_pool2d),
        modules=(KnownModule("torch.nn.modules.pooling.MaxPool2d"),),
        originals=Originals("nn.functional.max_pool2d max_pool2d"),
    ),
    Pattern(
        Role.SQUEEZE_EXCITE,
        modules=(
            KnownModule("torchvision.ops.misc.SqueezeExcitation", via=None, only_if=_has_torchvisions_gate),
            KnownModule("timm.layers.squeeze_excite.SEModule", via=None, only_if=_only_averages),
            KnownModule("timm.layers.squeeze_excite.EffectiveSEModule", via=None, only_if=_only_averages),
            KnownModule("timm.models._efficientnet_blocks.SqueezeExcite", via=None),
            KnownModule("timm.models.senet.SEModule", via=None),
            KnownModule(
                "transformers.models.efficientnet.modeling_efficientnet.EfficientNetSqueezeExciteLayer",
                via=None,
                only_if=lambda module: _pools_with(module, "squeeze"),
            ),
            KnownModule(
                "transformers.models.regnet.modeling_regnet.RegNetSELayer",
                via=None,
                only_if=lambda module: _pools_with(module, "pooler"),
            ),
        ),
        originals=Originals("mul Tensor.mul Tensor.__mul__ Tensor.mean nn.functional.adaptive_avg_pool2d"),
    ),
    Pattern(
        Role.PASS_THROUGH,
        modules=(
            KnownModule("torch.nn.modules.dropout.Dropout", only_if=_is_inactive("p")),
            KnownModule("torch.nn.modules.dropout.Dropout2d", only_if=_is_inactive("p")),
        ),
        dropouts=(F.dropout, F.dropout2d),
        originals=Originals("nn.functional.dropout nn.functional.dropout2d"),
    ),
    Pattern(
        Role.PASS_THROUGH,
        modules=(
            KnownModule("torch.nn.modules.linear.Identity", via=None),
            KnownModule(
                "torch.nn.modules.container.Sequential",
                via=None,
                only_if=lambda module: type(module).__iter__ is nn.Sequential.__iter__,
                calls_children=True,
            ),
            KnownModule(_STOCHASTIC_DEPTH, via="stochastic_depth", only_if=_is_inactive("p")),
            KnownModule(_DROP_PATH, via="drop_path", only_if=_is_inactive("drop_prob")),
            KnownModule("timm.layers.drop.DropBlock2d", via=None, only_if=_is_inactive("drop_prob")),
        ),
    ),
    Pattern(  # A module takes its first row that applies, so these two are active here.
        Role.SCALE,
        modules=(
            KnownModule(_STOCHASTIC_DEPTH, via="stochastic_depth"),
            KnownModule(_DROP_PATH, via="drop_path"),
        ),
        originals=Originals("Tensor.mul Tensor.__mul__ Tensor.new_empty"),
    ),
)

# A squeeze-excite module's children run between its two halves, and the second half reads the batch norm's
# input again. So they must write to no tensor but their argument, like the modules in the table and these.
GATE_LAYERS = (
    "gpu_nn2d._norm_module.NormModule",
    "gpu_nn2d.modules.AdaptiveAvgPool2d",
    "torch.nn.modules.pooling.AdaptiveAvgPool2d",
    "torch.nn.modules.conv.Conv2d",
    "torch.nn.modules.linear.Linear",
    "torch.nn.modules.activation.Sigmoid",
    "torch.nn.modules.activation.Hardsigmoid",
    "timm.layers.activations.Sigmoid",
    "timm.layers.activations.HardSigmoid",
)

# What drop path and the squeeze-excite modules call with the stand-in.
MULTIPLY_FUNCTIONS = torch.mul, Tensor.mul, Tensor.__mul__
# Each takes the function's arguments after the tensor, and says whether they ask for `[N, C, 1, 1]` means.
PLANE_MEAN_FUNCTIONS: dict[Any, Callable[..., bool]] = {
    Tensor.mean: lambda *args, **kwargs: args == ((2, 3),) and kwargs == {"keepdim": True},
    F.adaptive_avg_pool2d: lambda output_size: output_size in (1, (1, 1), [1, 1]),
}

# Views of the table.
TENSOR_METHODS = {name: getattr(Tensor, name) for row in PATTERNS for name in row.methods}
IN_PLACE_FUNCTIONS = frozenset(function for row in PATTERNS for function in row.in_place)
DROPOUT_FUNCTIONS = tuple(function for row in PATTERNS for function in row.dropouts)
ADD_FUNCTIONS = tuple(function for row in PATTERNS if row.role is Role.ADD for function in row.callables())
MAX_POOL_FUNCTIONS = next(row.functions for row in PATTERNS if row.role is Role.MAX_POOL)
ACTIVATION_FUNCTIONS = {
    function: row.activation for row in PATTERNS if row.activation for function in row.callables()
}
