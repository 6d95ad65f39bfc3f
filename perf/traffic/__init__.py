"""`python -m perf traffic`: counts the bytes that a training step moves outside its convolutions.

goals      which models are counted by default, and their targets
models     builds a model from its name, and says which part of it is counted and at what batch
layouts    says which of stock's CUDA ops first copy a tensor into another layout
count      runs a step, and adds up the bytes of its torch ops and of our launches
records    stores the figures, `tables` prints them, and `run` drives it all
"""
