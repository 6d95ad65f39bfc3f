"""`python -m perf bench`: times the layers, and whole training steps, against their peers on a GPU.

A *case* is a workload or a model, in one layout and one dtype. Its *contenders* are the implementations that
are timed side by side, such as ours on Triton, eager torch and `torch.compile`. A *row* holds the figures of
one contender in one direction of one case.

    run                   chooses the cases, and writes each one's rows
    cases, models, sweep  the three kinds of case: a layer, a training step, and a layer under other tunings
    measure, verify       check each contender's results, and then time it
    clock                 the GPU calls that timing needs, and a stand-in for rehearsals
    precompile            fills the compilers' caches before a quick run
    environment, results  describe where a row comes from, and store it
    comparison, tables    turn rows into speed-ups, and print those

`sync_batch_norm` is a benchmark of its own, for several GPUs.
"""
