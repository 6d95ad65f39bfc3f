"""Hypothesis strategies for calls of every op, and for the memory under their tensors."""

import math
from typing import NamedTuple

from hypothesis import strategies as st

from tests.support.checks import ACTIVATIONS, GIVES_NCHW, BatchNormCase, LayerCase
from tests.support.group_norm import GroupNormCase
from tests.support.tensors import DTYPES, LAYOUTS, random

# On and beside the widths of vectors, warps and tiles. Hypothesis favours the first of each.
_IMAGES = (3, 1, 2, 5, 8, 17, 90, 170, 700)
_CHANNELS = (5, 1, 2, 3, 8, 16, 19, 24, 27, 40, 64, 70, 130, 300)
_SIDES = (7, 1, 2, 3, 4, 8, 9, 14, 16, 17, 33, 64, 72, 130)
_PADDINGS = (1, 0, 0, 0, 2, 3, 8, 20, -1, -3, -9)

_dtypes = st.sampled_from(DTYPES)
_layouts = st.sampled_from(LAYOUTS[:2]) | st.sampled_from(LAYOUTS)
_other_layouts = st.none() | st.sampled_from((*LAYOUTS, "expanded"))


@st.composite
def _shapes(draw, elements):
    choices, shape = (_IMAGES, _CHANNELS, _SIDES, _SIDES), [1] * 4
    for dim in draw(st.permutations(range(4))):
        room = elements // math.prod(shape)
        shape[dim] = draw(st.sampled_from([size for size in choices[dim] if size <= room]))
    return tuple(shape)


def _lrn_arguments(shape):
    return st.tuples(
        st.integers(1, 7) | st.integers(1, 24) | st.just(2 * min(shape[1], 20) + 1),
        st.sampled_from((0.7, 1e-4, 3.0, 0.0)),
        st.sampled_from((0.75, 0.5, 1.0, 1.3)),
        st.sampled_from((1.2, 1.0, 2.0)),
    )


@st.composite
def _pad_arguments(draw, shape, reflect=False):
    padding, others = (), math.prod(shape)
    for size in (shape[3], shape[2]):
        others //= size
        longest = max(size + 2, 60_000 // others)
        pairs = [(a, b) for a in _PADDINGS for b in _PADDINGS if 0 < size + a + b <= longest]
        pairs = [pair for pair in pairs if not reflect or max(pair) < size]
        padding += draw(st.just((0, 0)) | st.sampled_from(pairs) | st.sampled_from(pairs))
        others *= size + sum(padding[-2:])
    return (padding,)


def _pool_arguments(shape):
    def sizes(size):
        return st.sampled_from((2, 1, 3, size, size + 1, *(max(size // n, 1) for n in (2, 4, 8))))

    return st.tuples(st.tuples(sizes(shape[2]), sizes(shape[3])) | st.just((1, 1)))


_ARGUMENTS = {
    "local_response_norm": _lrn_arguments,
    "cross_map_lrn2d": _lrn_arguments,
    "softmax2d": lambda shape: st.just(()),
    "replication_pad2d": _pad_arguments,
    "reflection_pad2d": lambda shape: _pad_arguments(shape, reflect=True),
    "adaptive_avg_pool2d": _pool_arguments,
}


@st.composite
def layer_cases(draw, function, elements):
    shape = draw(_shapes(elements))
    arguments = draw(_ARGUMENTS[function](shape))
    keep_layout = function in GIVES_NCHW and draw(st.booleans())
    return LayerCase(
        function, shape, arguments, draw(_dtypes), draw(_layouts), draw(_other_layouts), keep_layout
    )


@st.composite
def batch_norm_cases(draw, elements):
    shape, dtype, layout = draw(_shapes(elements)), draw(_dtypes), draw(_layouts)
    activation = draw(st.sampled_from(tuple(ACTIVATIONS)) | st.just("relu"))
    grad_layout = draw(_other_layouts)
    if activation and grad_layout == "expanded":  # It cannot be zeroed near the activation's kinks.
        grad_layout = None
    return BatchNormCase(
        shape,
        dtype,
        layout,
        # Two or three values normalise to almost constants, which leaves a gradient of mere rounding.
        training=math.prod(shape) > 3 * shape[1] and draw(st.sampled_from((True, True, False))),
        activation=activation,
        residual=draw(_other_layouts | st.just(layout)),
        grad_layout=grad_layout,
        parameters=draw(st.sampled_from(("weight bias", "weight", "bias", ""))),
        frozen=draw(st.sampled_from(("", "input", "weight bias", "residual"))),
        half_parameters=draw(st.booleans()),
    )


@st.composite
def group_norm_cases(draw, elements):
    case = draw(batch_norm_cases(elements).filter(lambda case: math.prod(case.shape[2:]) > 3))  # as above
    shared = {name: value for name, value in case._asdict().items() if name in GroupNormCase._fields}
    channels = case.shape[1]
    groups = draw(st.sampled_from([None, *(n for n in range(1, channels + 1) if channels % n == 0)]))
    shared["widen"] = groups is not None and case.dtype.itemsize == 2 and draw(st.booleans())
    shared["activation_first"] = draw(st.booleans())
    running = None if groups else draw(st.sampled_from((None, "train", "eval")))
    return GroupNormCase(groups=groups, keep_layout=draw(st.booleans()), running=running, **shared)


class Memory(NamedTuple):
    """How an image tensor lies in memory, and which of its values are not finite."""

    order: list  # of the dimensions, innermost first
    step: int  # the innermost stride
    gaps: list  # after each dimension
    offset: int
    repeats: list  # whether each dimension of an "expanded" tensor has stride 0
    specials: list  # (flat position, value)

    def random(self, shape, dtype, device, layout):
        """Like `tensors.random`. The memory around the view holds NaN."""
        sizes = [1 if layout == "expanded" and self.repeats[d] else shape[d] for d in range(4)]
        strides, span = [0] * 4, self.step
        for dim in self.order:
            strides[dim], span = span, span * sizes[dim] + self.gaps[dim]
        values = random(sizes, dtype, device)
        for position, value in self.specials:
            values.view(-1)[position % values.numel()] = value
        memory = values.new_full((self.offset + span,), math.nan)
        return memory.as_strided(sizes, strides, self.offset).copy_(values).expand(shape).detach()


memories = st.builds(
    Memory,
    st.sampled_from(([3, 2, 1, 0], [1, 3, 2, 0], [3, 2, 0, 1])) | st.permutations(range(4)),
    st.sampled_from((1, 1, 1, 2, 3)),
    st.lists(st.sampled_from((0, 0, 0, 0, 1, 2, 4, 8)), min_size=4, max_size=4),
    st.integers(0, 16),
    st.lists(st.booleans(), min_size=4, max_size=4),
    st.lists(
        st.tuples(
            st.sampled_from((0, -1)) | st.integers(0, 10**6), st.sampled_from((math.nan, math.inf, -math.inf))
        ),
        max_size=2,
    ),
)
