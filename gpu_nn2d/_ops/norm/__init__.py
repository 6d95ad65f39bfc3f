"""Batch norm and group norm, fused with their epilogue, for every backend.

`../norm_functions.py` has the public functions. Each kind of norm checks its own arguments, and from there on
all share one path.

    checked.py      a call whose arguments have been checked, and that has yet to run
    batch.py        checks a batch norm, and chooses its backend
    frozen.py       the frozen layers' form of that, which turns half input into float32
    sync.py         the form whose statistics span processes, through the collectives in peers.py
    group.py        checks a group norm or an instance norm
    checks.py       the errors that bad arguments raise
    layers.py       what a module adds: which buffers and statistics its mode calls for
    forward.py      runs a checked norm with an epilogue
    schedules.py    what each pass allocates, saves and returns
    inputs.py       the parts of a schedule that the two stages share
    autograd.py     the `autograd.Function`
"""
