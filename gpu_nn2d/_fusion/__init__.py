"""Fuses a norm with the ops that its caller is about to apply, such as an add and an activation.

`fuse` (in `../_convert.py`) only gives each norm our class and a mark. The code that calls the layer is
not traced, rewritten or replaced. When a marked layer is called, it reads ahead in that code's bytecode. If
the next things to happen to its result are ops that it can fuse, its *steps*, and nothing else can see that
result, the layer does not run yet. It returns a stand-in object. The caller's own ops then pass the stand-in
their real arguments, and the last of them makes the one fused call:

    out = self.bn(x)        # checks the arguments, and returns a `Deferred`
    out += skip             # `Deferred.__iadd__` keeps `skip`
    out = F.relu(out)       # `Deferred.__torch_function__` runs bn(x, residual=skip, activation="relu")

A squeeze-excite module uses its input twice. When it asks the stand-in for the planes' means, the batch norm
takes its statistics and those means. The rest waits for the multiplication by the gate.

So no operation changes order. The look-ahead decides only when the norm runs, never what is computed.
Where both sides of an add end in a norm, the later one takes the add (`lookahead/shortcut.py`). All of
this is the same on the torch backend, where the fused call is then made of separate ops again.

A "norm" is a batch, group or instance norm. Only a batch norm takes drop path, squeeze-excite or max-pool.
"Stock" means the unconverted layer, and the separate ops that the model's author wrote.

    forward.py          the `forward` of every fusable layer: run now, or defer?
    obstacles.py        states of the process that rule fusion out, such as an attached debugger
    lookahead/          `decide`: what will the caller do next with the result?
    steps.py            the kinds of step, and the orders in which they can be fused
    patterns.py         the table of the functions and modules that make those steps
    deferred.py         the stand-ins, on the base class in stand_in.py
    waiting.py          collects the steps' arguments from a stand-in, and makes the fused call
    saved_tensors.py    makes a fused call save what the separate ops would, for autograd and checkpointing
    *_layers.py         fusable subclasses of other libraries' norms, with adapters.py and frozen.py
    events.py           what the layers tell `gpu_nn2d.explain`, which shows users what was fused and why not
"""
