"""Finds out what will happen next to a norm's result, by reading ahead in the functions that called it.

`decide(layer, frame)` is the whole interface. It runs none of the model's code, and never raises.
docs/architecture.md works through an example.

    decision.py       `decide`: reuses an earlier decision if it still holds, or else looks ahead
    callers.py        finds the frame that a result is returned to, and where that frame resumes
    interpreter.py    steps through one frame's next instructions, following the result
    shortcut.py       recognises `out = bn(x); out += downsample(x)`, where other code runs before the add
    callees.py        looks up a function or module in the table of what may be fused (`../patterns.py`)
    scope.py          a frame's variables, as the interpreter reads them
    peek.py           attribute access, indexing and comparison that cannot run the model's code
    facts.py          records all that a look-ahead read, so that the next call need only check it
    analysis.py       what a function's bytecode tells before it runs: call sites, loops, live variables
    bytecode.py       translates each Python version's bytecode into one small instruction set
"""

from .decision import decide

__all__ = ["decide"]
