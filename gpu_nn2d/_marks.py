"""The attributes that `convert` and `fuse` set on a layer. Pickled models hold these names."""

# On each layer whose class was swapped, for `revert`. A layer that was built as ours lacks it: it may be
# called with `residual=`, so it has to stay ours.
CONVERTED = "_gpu_nn2d_converted"
# On each batch norm that may look ahead. It is all that a model stores about fusion.
FUSED = "_gpu_nn2d_fused"
