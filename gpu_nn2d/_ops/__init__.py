"""One file or folder per op: argument checks, output shape and layout, and autograd, for every backend."""
