"""`python -m perf audit`: finds out what each workload would ask of an H100, with no GPU. It times nothing.

A *pass* is the forward or the backward direction of a workload. An *image* is a tensor of about the size of
the input or the output, as opposed to per-channel values, partials and masks. For each pass:

    passes       catches its launches, by running the layer at full size on meta tensors
    sampling     compiles each launch, and executes a few of its blocks in the emulator
    passes       turns those counts into figures for the whole launch
    findings     holds the figures against the rules, with the help of `waves` and `causes`

`traffic` models the bytes that a pass moves, and `byte_checks` tests that model. `variants` and
`model_layers` extend the audit to whole models. `records` stores the figures, `regressions` compares them
with the stored ones, `tables` prints them, and `run` drives it all.
"""
