"""The layers as torch ops.

They run where no kernel does: on other devices, under tracers and transforms, and in a backward pass that
is itself differentiated. The forward functions also compile under TorchScript.
"""
