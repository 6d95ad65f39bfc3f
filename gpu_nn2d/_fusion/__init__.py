"""Fuses a batch norm with the add and the activation that its caller is about to apply.

`fuse` (in `../_convert.py`) only gives each batch norm our class and a mark. The code that calls the layer is
not traced, rewritten or replaced. When a marked layer is called, it reads ahead in that code's bytecode. If
the next things to happen to its result are an add, an activation or both, and nothing else can see that
result, the layer does not run yet. It returns a stand-in object. The caller's own add and activation then
pass the stand-in their real arguments, and the last of them makes the one fused call:

    out = self.bn(x)        # checks the arguments, and returns a `Deferred`
    out += skip             # `Deferred.__iadd__` keeps `skip`
    out = F.relu(out)       # `Deferred.__torch_function__` runs bn(x, residual=skip, activation="relu")

So no operation changes order. The look-ahead decides only when the batch norm runs, never what is computed.
Where both sides of an add end in a batch norm, the later one takes the add (`lookahead/shortcut.py`). All of
this is the same on the torch backend, where the fused call is then made of separate ops again.

"Stock" means the unconverted layer, and the separate ops that the model's author wrote.

    forward.py          the `forward` of every fusable layer: run now, or defer?
    obstacles.py        states of the process that rule fusion out, such as an attached debugger
    lookahead/          `decide`: what will the caller do next with the result?
    patterns.py         the table of the adds, activations and no-ops that may follow a batch norm
    deferred.py         the stand-ins, on the base class in stand_in.py
    saved_tensors.py    makes a fused call save what the separate ops would, for autograd and checkpointing
    *_layers.py         fusable subclasses of other libraries' batch norms, with adapters.py and frozen.py
    events.py           what the layers tell `gpu_nn2d.explain`, which shows users what was fused and why not
"""
