"""Why a kernel misses a tuning point, where the cause is in its design and no figure shows it."""

_RECOMPUTES = "it computes each denominator again, with its power, since forward keeps only the input"
_THROUGH_SHARED = "each element goes to and from a tile in shared memory by itself"
_REGROUPS = (
    "pixels that start off 16-byte bounds are loaded as flat vectors, and Triton chooses the layout in "
    "which shared memory regroups them"
)
_ALL_CHANNELS = "a block holds all channels of its pixels, so with very many it has room for only a short run"
_GATHERS = "each lane finds its own window, and windows of tiny planes lie a few elements apart"
_STRETCHES = "the threads of a pixel start whole stretches of channels apart, which can be the same bank"

# By the kernel's name and the point. Triton's kernels have a dot in their names, and CuPy's do not.
CAUSES = {
    ("batch_norm.moments", "waits"): "on odd planes each load needs a mask, and ptxas holds some loads back",
    ("lrn.backward", "instructions"): _RECOMPUTES,
    ("lrn.backward", "lines"): (
        "it loads each run of channels again, shifted, for the neighbours on each side"
    ),
    ("lrn.backward", "sectors"): "its runs of odd planes are short, and start partway through a sector",
    ("lrn.backward", "waits"): "its windows take most of the registers, so ptxas holds some loads back",
    ("lrn.forward", "sectors"): "a single image fills half of the SMs only with short runs of pixels",
    ("pad.backward", "instructions"): (
        "with three channels, few elements share the search for a pixel's copies"
    ),
    ("pad.forward", "width"): (
        "it transposes, and output planes start off 16-byte bounds; a Triton tile cannot give each channel "
        "a start of its own and still load channels as vectors"
    ),
    ("pool.band", "instructions"): "rows off 16-byte bounds load narrow, and each window is summed apart",
    ("pool.band", "sectors"): "a program reads part of each row, and odd rows start partway through a sector",
    ("pool.gather", "instructions"): _GATHERS,
    ("pool.gather", "lines"): _GATHERS,
    ("softmax.backward", "banks"): _REGROUPS,
    ("softmax.backward", "sectors"): _ALL_CHANNELS,
    ("softmax.forward", "banks"): _REGROUPS,
    ("softmax.forward", "sectors"): _ALL_CHANNELS,
    ("lrn_backward", "banks"): _STRETCHES,
    ("lrn_backward", "instructions"): f"{_THROUGH_SHARED}, and {_RECOMPUTES}",
    ("lrn_backward", "waits"): "that code is for pixels too long for shared memory, and runs for no others",
    ("lrn_forward", "banks"): _STRETCHES,
    ("lrn_forward", "instructions"): f"{_THROUGH_SHARED}, and the window's size is a run-time value",
    ("pool_backward", "instructions"): _THROUGH_SHARED,
    ("pool_forward", "instructions"): _THROUGH_SHARED,
    ("pool_reduce", "lines"): "on tiny planes each lane has a plane of its own",
    ("softmax_backward", "instructions"): f"{_THROUGH_SHARED}, and few channels share a pixel's set-up",
    ("softmax_backward", "lines"): _ALL_CHANNELS,
    ("softmax_backward", "sectors"): _ALL_CHANNELS,
    ("softmax_forward", "instructions"): f"{_THROUGH_SHARED}, and few to a thread share a pixel's set-up",
    ("softmax_forward", "lines"): _ALL_CHANNELS,
    ("softmax_forward", "sectors"): _ALL_CHANNELS,
}
