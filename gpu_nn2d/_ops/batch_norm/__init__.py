"""Batch norm, fused with an add and an activation, for every backend.

forward.py      the function: checks a call, chooses its backend, and runs it
layers.py       what a module adds: which buffers and statistics its mode calls for
checks.py       the errors that bad arguments raise
schedules.py    what each pass allocates, saves and returns
autograd.py     the `autograd.Function`
sync.py         statistics that span processes, through the collectives in peers.py
"""
