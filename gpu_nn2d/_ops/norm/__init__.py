"""Batch norm, fused with its epilogue, for every backend. `../norm_functions.py` has the public functions.

forward.py      checks a call, chooses its backend, and runs it
frozen.py       the frozen layers' form of it, which turns half input into float32
layers.py       what a module adds: which buffers and statistics its mode calls for
checks.py       the errors that bad arguments raise
schedules.py    what each pass allocates, saves and returns
inputs.py       the parts of a schedule that the two stages share
autograd.py     the `autograd.Function`
sync.py         statistics that span processes, through the collectives in peers.py
"""
