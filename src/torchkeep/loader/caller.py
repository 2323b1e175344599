"""Tell a loop from a lone `next`, which the iterator protocol does not.

It matters for a pass that has given one batch when a second pass begins: a loop will come back for more, and the
second is a look at the data; an iterator that is merely kept was itself the look.
"""

import dis
from types import FrameType

# `yield from` is YIELD_FROM in Python 3.10 and SEND later. Without computed gotos, 3.10 fuses an instruction with the
# FOR_ITER that follows it, and the frame still shows the first.
_LOOPING = {"FOR_ITER", "GET_ITER", "SEND", "YIELD_FROM"}


def is_looping(caller: FrameType | None) -> bool:
    """Whether `caller` is asking for the item in a `for` or a `yield from`, be it through `enumerate` or `zip`."""
    if caller is None:
        return False
    code, at = caller.f_code.co_code, caller.f_lasti
    # A long loop's instruction has a prefix, at which Python 3.10 leaves the frame.
    while code[at] == dis.EXTENDED_ARG:
        at += 2
    return dis.opname[code[at]] in _LOOPING
