"""Read from the user's bytecode what the iterator protocol does not say. `guesses` draws the conclusions."""

import dis
from types import CodeType, FrameType

CallSite = tuple[CodeType, int]
"""A piece of code, and the offset of an instruction in it."""

# `yield from` is YIELD_FROM in Python 3.10 and SEND later. Without computed gotos, 3.10 fuses an instruction with the
# FOR_ITER that follows it, and the frame still shows the first.
_LOOP_INSTRUCTIONS = {"FOR_ITER", "GET_ITER", "SEND", "YIELD_FROM"}


def site_of(frame: FrameType) -> CallSite:
    return frame.f_code, frame.f_lasti


def is_in_loop(frame: FrameType | None) -> bool:
    """Return whether the frame is running a `for` or a `yield from`, be it through `enumerate` or `zip`."""
    if frame is None:
        return False
    code, offset = frame.f_code.co_code, frame.f_lasti
    # A long loop's instruction has a prefix, at which Python 3.10 leaves the frame.
    while code[offset] == dis.EXTENDED_ARG:
        offset += 2
    return dis.opname[code[offset]] in _LOOP_INSTRUCTIONS


def is_compared(site: CallSite) -> bool:
    """Return whether the value read at this site goes into a comparison, as in `while loader.epoch < args.epochs`."""
    code, offset = site
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset and not instruction.opname.startswith(("LOAD_", "EXTENDED_ARG", "BINARY_")):
            return instruction.opname == "COMPARE_OP"
    return False
