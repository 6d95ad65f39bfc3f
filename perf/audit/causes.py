"""Why a kernel misses a tuning point, where the cause lies in its design and no figure shows it."""

_RECOMPUTES = "it computes each denominator and its power again, because forward keeps only the input"
_THROUGH_SHARED = "elements go to and from a tile in shared memory one at a time"
_REGROUPS = (
    "pixels that do not start at a multiple of 16 bytes are loaded as flat vectors and regrouped in shared "
    "memory, in a layout that Triton chooses"
)
_FEW_CLASSES = f"{_THROUGH_SHARED}, and a pixel's set-up is spread over few classes"
_ALL_CHANNELS = (
    "a block holds all channels of its pixels, so with very many channels it holds only a few pixels"
)
_GATHERS = (
    "the window of each element is found separately, and on tiny planes the windows lie a few elements apart"
)
_SAME_BANK = (
    "each thread of a pixel takes its own range of channels, and those ranges can start in the same bank"
)
_WHOLE_PLANES = (
    "small planes are too short to split, so their number fixes the grid, however many programs fit on an SM"
)

# By the kernel's name and the rule. Triton's kernels have a dot in their names, and CuPy's do not.
CAUSES = {
    (
        "batch_norm.moments",
        "waits",
    ): "on planes of odd size each load needs a mask, and ptxas issues some of the loads late",
    ("cross_entropy.backward", "instructions"): f"{_REGROUPS}, once for the logits and once for the gradient",
    (
        "cross_entropy.backward",
        "waits",
    ): "a pixel's 150 classes take many 4-byte loads, and ptxas issues some late",
    ("lrn.backward", "instructions"): _RECOMPUTES,
    (
        "lrn.backward",
        "lines",
    ): "it loads each run of channels again, shifted, to get the neighbours on each side",
    (
        "lrn.backward",
        "sectors",
    ): "on odd planes, a program's runs of pixels are short and start within a sector",
    (
        "lrn.backward",
        "waits",
    ): "its windows take most of the registers, so ptxas issues some of the loads late",
    ("lrn.forward", "sectors"): "a single image fills half of the SMs only if each program takes few pixels",
    ("pad.backward", "instructions"): "the search for a pixel's copies is spread over only three channels",
    ("pad.forward", "width"): (
        "it transposes, and the output planes do not start at multiples of 16 bytes; a Triton tile cannot "
        "give each channel a start of its own and still load the channels as vectors"
    ),
    (
        "pool.band",
        "instructions",
    ): "rows that do not start at a multiple of 16 bytes are not loaded as whole vectors, "
    "and each window is summed separately",
    (
        "pool.band",
        "sectors",
    ): "a program reads part of each row, and rows of odd length start partway through a sector",
    ("pool.gather", "instructions"): _GATHERS,
    ("pool.gather", "lines"): _GATHERS,
    ("softmax.backward", "banks"): _REGROUPS,
    ("softmax.backward", "sectors"): _ALL_CHANNELS,
    ("softmax.forward", "banks"): _REGROUPS,
    ("softmax.forward", "sectors"): _ALL_CHANNELS,
    ("squeeze_excite.means", "instructions"): (
        "SiLU takes 9 instructions for each 2-byte element, a quarter of a 7x7 plane's tile is padding, and "
        "a thread spreads its set-up over only half of such a plane"
    ),
    ("squeeze_excite.excite", "waves"): _WHOLE_PLANES,
    ("squeeze_excite.gradient", "waves"): _WHOLE_PLANES,
    ("squeeze_excite.means", "waves"): _WHOLE_PLANES,
    ("squeeze_excite.plane_sums", "waves"): _WHOLE_PLANES,
    ("cross_entropy_backward", "instructions"): _FEW_CLASSES,
    ("cross_entropy_forward", "instructions"): _FEW_CLASSES,
    ("lrn_backward", "banks"): _SAME_BANK,
    ("lrn_backward", "instructions"): f"{_THROUGH_SHARED}, and {_RECOMPUTES}",
    (
        "lrn_backward",
        "waits",
    ): "the code that waits runs only for pixels with too many channels for shared memory",
    ("lrn_forward", "banks"): _SAME_BANK,
    ("lrn_forward", "instructions"): f"{_THROUGH_SHARED}, and the window's size is a run-time value",
    ("pool_backward", "instructions"): _THROUGH_SHARED,
    ("pool_forward", "instructions"): _THROUGH_SHARED,
    ("pool_reduce", "lines"): "on tiny planes each thread has a plane of its own",
    (
        "softmax_backward",
        "instructions",
    ): f"{_THROUGH_SHARED}, and a pixel's set-up is spread over few channels",
    ("softmax_backward", "lines"): _ALL_CHANNELS,
    ("softmax_backward", "sectors"): _ALL_CHANNELS,
    (
        "softmax_forward",
        "instructions",
    ): f"{_THROUGH_SHARED}, and a thread spreads a pixel's set-up over few channels",
    ("softmax_forward", "lines"): _ALL_CHANNELS,
    ("softmax_forward", "sectors"): _ALL_CHANNELS,
}
