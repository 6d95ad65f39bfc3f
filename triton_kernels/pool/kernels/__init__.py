"""Pooling's kernels, one to a file. `../plan.py` says which one runs when.

planes.py                global pooling of dense NCHW: a program sums several whole planes
band.py                  large windows: a program sums a few that lie side by side
finish.py                adds the partials, where one of those two has split its windows
gather.py                small windows: a thread sums each
downsample_backward.py   the usual backward pass: a thread sums at most four gradients
zones.py                 its table of distinct gradients
"""
