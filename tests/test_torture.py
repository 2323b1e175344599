import pytest

from tests.torture import torture


@pytest.mark.slow
def test_no_acknowledged_checkpoint_is_lost_to_a_kill(run):
    counts = torture(run, kills=20)
    assert counts["lost"] == 0
    assert counts["writing"] + counts["pruning"] > 0, "no kill landed inside a save"
