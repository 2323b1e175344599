"""Every use of Ignite's private parts. It is tested with Ignite 0.5, and never imports it."""

import sys
import traceback
from types import FrameType

_ENGINE_MODULE = "ignite.engine.engine"


def is_engines(frame: FrameType) -> bool:
    """Tell whether the frame runs the code of an `Engine`."""
    return frame.f_globals.get("__name__") == _ENGINE_MODULE


def has_yet_to_end_epoch() -> bool:
    """Tell whether the caller handles the last batch of an epoch, whose end has handlers too.

    Ignite works its epoch out from the step, so from here it would resume in the next epoch, and never end this one.
    """
    if _ENGINE_MODULE not in sys.modules:
        return False
    events = sys.modules[_ENGINE_MODULE].Events
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_firing = is_engines(frame) and frame.f_code.co_name == "_fire_event"
        if is_firing and frame.f_locals["event_name"] == events.ITERATION_COMPLETED:
            engine = frame.f_locals["self"]
            is_last_batch = engine.state.epoch_length and engine.state.iteration % engine.state.epoch_length == 0
            return bool(is_last_batch and engine._event_handlers.get(events.EPOCH_COMPLETED))
    return False
