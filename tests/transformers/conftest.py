import gc
import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _own_environment():
    """A Trainer leaves its settings in environment variables and in Accelerate's global state."""
    from accelerate.state import AcceleratorState, GradientState

    gc.collect()
    gc.freeze()  # each train() collects garbage, which takes longer than the training if it has to walk all imports
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)  # noqa: SLF001
    GradientState._reset_state()  # noqa: SLF001
