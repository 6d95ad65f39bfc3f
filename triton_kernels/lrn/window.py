"""The window: the channels whose squares are summed for one output. Plans and kernels share these types.

The window of channel `c` is channels `c - before .. c + after` of the same pixel. Channels outside the tensor
count as zero. The window's *neighbours* are its `before + after` channels other than `c`.

The windows of a range of channels extend beyond that range. Those extra channels, of both sides together, are
the range's *halo*. In forward it has `before + after` channels, however long the range is.

`keep_first` is for `CrossMapLRN2d`. Torch's version has an off-by-one error that never drops channel 0 from
its running sum. Trained checkpoints depend on that, so we compute the same. With `before = after = 1`:

    channel     window      with keep_first
    0           0 1         0 1
    1           0 1 2       0 1 2
    2           1 2 3       1 2 3 and 0       From here on `c > before`: the window is *past* channel 0,
    3           2 3 4       2 3 4 and 0       and channel 0 is an extra term.

So with `keep_first` every output depends on `x[0]`, and the gradient of `x[0]` is a sum over all channels.
"""

from typing import NamedTuple

from ..annotations import Int


class LrnWindow(NamedTuple):
    """The layer's settings that a kernel takes at compile time."""

    before: int
    after: int
    keep_first: bool
    beta_is_three_quarters: bool  # The default. That power needs only square roots.


class WindowSides(NamedTuple):
    """`before` and `after` as run-time values, for the kernels that loop over a long window."""

    before: Int
    after: Int
