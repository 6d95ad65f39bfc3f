"""Sweeps in which every plane has sums or factors of its own. A *plane* is one channel of one image.

Batch norm sums and scales whole channels, so its tiles may mix images freely. Squeeze-excite and group norm
have to keep the images apart. This folder divides the planes among programs, addresses them and sums them, in
NCHW and in channels_last. It has no op's formulas: `../squeeze_excite/` and `../group_norm/` build on it.

    tiling.py      how planes are divided into tiles and among programs. Start here.
    plan.py        the launches that both ops have: the planes' moments, and adding up a table
    arguments.py   the named tuples that carry a tiling to its kernel
    strip.py       which planes and pixels a program owns, and where they lie in memory
    memory.py      loading and storing a tile, and spreading each plane's factors over it
    bit_mask.py    one bit for each element of a tile
    sums.py        summing each plane, and adding up the partials of planes that were split
    moments.py     the mean and the variance of each plane, and the kernel that writes them
"""
