import sys

import pytest


@pytest.fixture(autouse=True)
def _forget_accelerates_singletons():
    """Preparing a loader sets them, and they would decide the device and the open loaders of later tests."""
    yield
    state = sys.modules.get("accelerate.state")
    if state is not None:
        state.AcceleratorState._reset_state(True)  # noqa: SLF001
        state.GradientState._reset_state()  # noqa: SLF001
