"""Tools that measure gpu_nn2d, with a GPU and without one. Run `python -m perf --help` in a checkout.

Each command has a folder:

    bench/       times layers and training steps on a GPU
    audit/       counts launches, bytes and instructions, with no GPU
    host/        times the CPU work of a call, with no GPU
    traffic/     counts the bytes that a training step moves outside its convolutions
    memory/      counts the bytes that a model keeps for backward
    gpu_check/   runs everything that needs a real GPU, under a time limit
    report/      turns the stored results into Markdown and plots

The commands have these in common:

    workloads/   the layer shapes to measure, and how to build each layer
    networks/    the whole models that no library builds by name
    emulator/    what stands in for a GPU; the tests use it too
    results/     the stored results
    common/      paths, the usage error, tables, progress, a simple kind of result file, and CUDA's
                 autocast for meta tensors

`guard.py`, `saved_memory.py` and `sync_batch_norm.py` are only other names for commands.
"""
