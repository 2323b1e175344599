import pytest

from tests.torture import report_histories, torture


@pytest.mark.slow
def test_no_acknowledged_checkpoint_is_lost_to_a_kill(run):
    counts = torture(run, kills=20)
    assert counts["lost"] == 0
    assert counts["writing"] + counts["pruning"] > 0, "no kill landed inside a save"


@pytest.mark.slow
def test_the_long_form_counts_what_its_histories_covered(capsys):
    assert report_histories(range(3), processes=1)
    assert "3 histories\n" in capsys.readouterr().out
