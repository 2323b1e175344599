"""A run with reports and a rewind record, as they were first written. Never write it again."""

import shutil
from pathlib import Path

import torchkeep as tk

SAMPLE = Path(__file__).parent / "format-1" / "reports-and-rewind"


def test_the_reports_and_the_rewind_still_count(run):
    shutil.copytree(SAMPLE, run)
    assert [(info.step, info.abandoned, info.metrics) for info in tk.checkpoints(run, abandoned=True)] == [
        (1, False, {"acc": 0.5, "loss": float("inf")}),
        (2, True, {"acc": 0.75}),
    ]
    assert tk.read(tk.find(run, "best"))["notes"] == {"mark": 1}
