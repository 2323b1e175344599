"""The imitation must punish a missing wait, or the other tests would prove nothing on it."""

import pytest
import torch

from tests.gpu.devices import imitation_only

pytestmark = imitation_only


@pytest.mark.parametrize("missing", [None, "before the copy", "before the next write", "before the host reads"])
def test_a_copy_on_a_side_stream_is_right_only_with_all_three_waits(missing):
    source, target = torch.zeros(4, device="cuda"), torch.zeros(4, pin_memory=True)
    side, copied = torch.cuda.Stream(), torch.cuda.Event()
    source += 1
    if missing != "before the copy":
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        target.copy_(source, non_blocking=True)
    copied.record(side)
    if missing != "before the next write":
        torch.cuda.current_stream().wait_event(copied)
    source += 1
    if missing != "before the host reads":
        copied.synchronize()
    is_right = target.tolist() == [1, 1, 1, 1]
    torch.cuda.synchronize()
    assert is_right == (missing is None)
