"""What the plans of all ops share: the `Launch` that they return, and the rules for tiles and registers."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._gpu import Gpu
from .._plan_tools import cdiv, iterations_per_program, next_power_of_two, round_up
from .._schedule import Schedule
from .matrix import CHANNELS, PIXELS, Access

# Elements that a program holds at once. With 8 warps that is two 16-byte accesses per thread and tensor.
TILE_ELEMENTS = 4096
# Warps that plans assume an SM to hold, which is what fits at 128 registers a thread. It is an assumption,
# because a plan is made before its kernel is compiled: a kernel that needs more registers gets fewer warps.
RESIDENT_WARPS = 16
MAX_PROGRAMS = 2**31 - 1  # in one launch
# The most tiles over which one program takes a norm's mean and variance, by the element's size in bytes. It
# sums deviations from the mean of its first tile. If that tile is untypical, as a blank image's border is,
# the variance cancels more with every tile: 512 of float32 would leave it good to only 0.4%. These limits
# keep that error near the rounding of the results.
MAX_MOMENT_TILES = {2: 128, 4: 16, 8: 128}

_REGISTERS_PER_SM = 65536
# Limits for each thread. 128 keeps 512 threads on an SM, enough to hide memory's latency, and most kernels
# stay below it unasked. 255 is the hardware's limit, under which none of them spills.
_OCCUPANCY_REGISTERS, MAX_REGISTERS = 128, 255

# Work that can be cut into this many waves of programs is simply cut so, since its last wave then costs
# little however empty it is. Less work goes to `iterations_per_program`, which models the last wave's cost.
_MANY_WAVES = 16
# 32-bit offsets serve up to here. The margin is for the elements that a last tile has beyond the tensor.
_INT32_OFFSET_LIMIT = 2**31 - 2**20


class Launch(NamedTuple):
    """One launch of a kernel, on a 1D grid.

    A kernel's parameters come in two parts. First are the tensors and the layer's settings, which the op's
    `launch.py` gives to the schedule. Last are the sizes, strides and tile, which are the plan's `arguments`.
    """

    kernel: Any
    programs: int
    warps: int
    arguments: tuple[Any, ...]
    registers: int = MAX_REGISTERS  # the limit for each thread

    @classmethod
    def of(
        cls,
        kernel: Any,
        *,
        programs: int,
        warps: int,
        arguments: dict[str, Any],
        registers: int = MAX_REGISTERS,
    ) -> "Launch":
        """Take the kernel's last arguments by name."""
        names = kernel.arg_names[len(kernel.arg_names) - len(arguments) :]
        return cls(kernel, programs, warps, tuple(arguments[name] for name in names), registers)

    def leading_arguments(self, **named: Any) -> list[Any]:
        """Put the kernel's first arguments in order, with None for each one that is not named."""
        names = self.kernel.arg_names[: len(self.kernel.arg_names) - len(self.arguments)]
        if unknown := named.keys() - names:
            raise TypeError(f"{self.kernel.__name__} has no parameter {min(unknown)}")
        return [named.get(name) for name in names]

    @property
    def options(self) -> dict[str, int]:
        """The compiler's options."""
        return {
            "num_warps": self.warps,
            # Left to choose its own limit, ptxas sometimes spills to fit one more program on an SM.
            "maxnreg": min(self.registers, _REGISTERS_PER_SM // (32 * self.warps)),
            "enable_fp_fusion": True,  # It is not the default after Triton 3.9.
            "sanitize_overflow": False,  # Triton would build these checks and, outside debugging, drop them.
        }


class TileSpec(NamedTuple):
    """A tile's shape, and what the compiler may assume about the sizes that mask it.

    An access vectorizes only if its mask is the same for the whole vector. So the kernel has to be told that,
    say, the channel count is a multiple of 8.
    """

    channels: int
    pixels: int
    channel_vector: int = 1  # The channel count is known to be a multiple of this,
    pixel_vector: int = 1  # the pixel count of this,
    plane_vector: int = 1  # and the plane's size of this.
    int64_offsets: bool = False


def make_tile(channels: int, pixels: int, accesses: Iterable[Access], int64_offsets: bool) -> TileSpec:
    """Return a tile whose masks split no vector of any of these accesses."""
    channel_vector = pixel_vector = plane_vector = 1
    for access in accesses:
        if access.contiguous_axis == CHANNELS:
            channel_vector = max(channel_vector, access.vector)
        elif access.contiguous_axis == PIXELS:
            pixel_vector = max(pixel_vector, access.vector)
            if not access.gapless:  # Then no vector may cross from one image into the next.
                plane_vector = max(plane_vector, access.vector)
    return TileSpec(channels, pixels, channel_vector, pixel_vector, plane_vector, int64_offsets)


def needs_int64(*max_offsets: int) -> bool:
    return max(max_offsets) >= _INT32_OFFSET_LIMIT


def tile_elements(itemsize: int) -> int:
    return TILE_ELEMENTS // 2 if itemsize == 8 else TILE_ELEMENTS  # A float64 takes two registers.


def best_tile_length(size: int, lengths: Sequence[int], min_utilization: float = 0.85) -> int:
    """Choose a tile's length along an axis of `size` elements, from `lengths` in order of preference.

    The last tile is padded, and utilization is the share of all tiles' elements that are real. Return the
    first length that has `min_utilization`, or else the one with the most. For a size of 150, tiles of 64
    use 150 of 192 elements, which is 78%, and tiles of 32 use 94%.
    """
    return max(lengths, key=lambda length: min(size / round_up(size, length), min_utilization))


def channels_last_tile_width(channels: int) -> int:
    """Return how many channels a tile of a channels_last tensor takes.

    Up to 32 channels go in a single tile. Beyond that a tile takes 64, which in a half type fill a 128-byte
    line. Where over a fifth of those tiles would be padding, it takes 32 if that pads less.
    """
    if channels <= 32:
        return next_power_of_two(channels)
    return best_tile_length(channels, (64, 32), min_utilization=0.8)


def register_limit(itemsize: int, *, int64_offsets: bool, fits_128: bool) -> int:
    """Hold a kernel to 128 registers a thread, for occupancy, where its plan expects it to fit in them.

    `fits_128` is the plan's knowledge of its own variant with 32-bit values and offsets. 64-bit ones take two
    registers each. One variant is known to spill under this limit: `CrossMapLRN2d`'s NCHW forward, by 16
    bytes, on sm_100 under Triton 3.6.
    """
    return _OCCUPANCY_REGISTERS if fits_128 and not int64_offsets and itemsize < 8 else MAX_REGISTERS


def split_loops(iterations: int, loops: int, gpu: Gpu, *, resident: int, min_iterations: int = 1) -> int:
    """Split `loops` loops of `iterations` over enough programs to fill the GPU. Return each one's iterations.

    `resident` is how many programs the plan assumes an SM to hold. More fit if the compiled kernel takes few
    registers, so the split is chosen to suit any number from `resident` to `3 * resident`.

    Each program gets at least `min_iterations`, to spread its set-up cost, unless that leaves half of the SMs
    without a program.
    """
    many_programs = _MANY_WAVES * resident * gpu.sm_count
    max_splits = iterations // min_iterations
    if loops * max_splits >= many_programs:  # With work for many waves, short programs balance best.
        return cdiv(iterations, min(cdiv(many_programs, loops), max_splits))
    return iterations_per_program(
        iterations,
        loops,
        sm_count=gpu.sm_count,
        resident=range(resident, 3 * resident + 1),
        min_iterations=min_iterations,
    )


def add_launch(schedule: Schedule, launch: Launch | None, **arguments: Any) -> None:
    """Add a planned launch to the schedule, with the kernel's other arguments by name."""
    assert launch is not None
    schedule.launch(launch, *launch.leading_arguments(**arguments))
