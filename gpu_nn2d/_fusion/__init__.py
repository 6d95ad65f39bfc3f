"""Fuses a batch norm with the add and the activation that its caller is about to apply.

No `forward` is traced, rewritten or replaced. At each call a fused layer reads ahead in its caller's
bytecode (`lookahead`). If the very next things to happen to its result are an add, an activation or both,
and nothing else can see that result, it returns a stand-in (`deferred`). The caller's own add and
activation then hand the stand-in their real arguments, and the last of them runs the one fused call.

So nothing is reordered. The look-ahead decides only when the batch norm runs, never what is computed, and
a decision is used again only while all that it was made from still holds (`facts`).
"""
