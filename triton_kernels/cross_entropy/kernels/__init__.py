"""Cross-entropy's kernels. A program owns all channels of its pixels, and a channel is a class.

    forward.py    each pixel's loss, or a program's sum of them
    finish.py     the sum or the mean, from the programs' partials
    backward.py   the gradient, from a softmax that it computes again
    targets.py    labels, class weights and label smoothing

With `p = softmax(x)`, a pixel's loss is `-sum(share * log(p))`, and its gradient `p * sum(share) - share`.
Its label has a share of `1 - smoothing`. Every class, the label too, has another `smoothing / C`. Each share
is multiplied by its class's weight. With 4 classes, label 1, smoothing 0.2 and no weights:

    share   0.05   0.85   0.05   0.05

The arguments in capitals are as in `softmax/kernels`. `SMOOTHS` says whether `smoothing` is above 0.
"""

from .backward import backward_kernel
from .finish import finish_kernel
from .forward import forward_kernel

__all__ = ["backward_kernel", "finish_kernel", "forward_kernel"]
