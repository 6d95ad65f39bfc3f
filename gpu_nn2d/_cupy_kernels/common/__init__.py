"""The code that several ops use. Each `*_plan.py` plans for the header of the same name.

| File | Job | Used by |
|---|---|---|
| `intrinsics.cuh` | All inline PTX | every op |
| `numeric.cuh` | Element types, fast division, strides, warp shuffles | every op |
| `vector.cuh` | 16-byte loads and stores, of which only some elements may count | every op |
| `tile.cuh` | Copies a tile between a tensor and shared memory | group norm, and the next two |
| `per_pixel.cuh` | Kernel body for ops that work along each pixel's channels | LRN, softmax, the loss |
| `gather.cuh` | Kernel body for ops whose output pixel sums a rectangle of inputs | padding, pooling |
| `imagewise.py` | Splits a batch that needs more blocks than a grid can have | all but the norms |
| `norm.cuh` | The stages of a pass, and optional per-channel tensors | the norms, the loss |
| `activation.cuh` | The activations and their derivatives | the norms |
| `totals.cuh` | Centred moments, and the backward pass's sums | the norms, the loss |
| `reduction.cuh` | Adds those up over a block, and over a grid's partials, in a fixed order | the same |
"""
