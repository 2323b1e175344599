import json
import logging
import math
import re
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import collected_warnings, marked, save_steps, steps_in


def on_a_stopped_clock(run, script):
    """Follow a script of (minutes that pass, method to call), and return what each `maybe_save` said."""
    now = [time.monotonic()]
    time.monotonic = lambda: now[0]
    answers = []
    with tk.Checkpointer(run, marked(), every=timedelta(minutes=10)) as ckpt:
        for step, (minutes, method) in enumerate(script, 1):
            now[0] += minutes * 60
            if method == "maybe_save":
                answers.append(ckpt.maybe_save(step))
            else:
                ckpt.save(step) if method == "save" else ckpt.resume()
    return answers


@pytest.mark.parametrize(
    ("script", "answers"),
    [
        ([(minutes, "maybe_save") for minutes in (0, 9, 2, 9, 2, 60, 0)], [0, 0, 1, 0, 1, 1, 0]),
        ([(9, "save"), (9, "maybe_save"), (2, "maybe_save")], [0, 1]),
        ([(30, "resume"), (9, "maybe_save"), (2, "maybe_save")], [0, 1]),
    ],
    ids=["construction", "save", "resume"],
)
def test_time_counts_from_the_last_save_or_resume_or_the_start(run, script, answers):
    assert in_new_process(on_a_stopped_clock, run, script) == answers


@pytest.mark.parametrize("every", [timedelta(0), timedelta(seconds=-1), 1.5, "10min"], ids=str)
def test_a_cadence_that_makes_no_sense_is_refused(run, every):
    with pytest.raises(tk.UsageError, match="every"):
        tk.Checkpointer(run, marked(), every=every)


def extremes(ckpt):
    found = (ckpt.best("loss", mode=mode) for mode in ("min", "max"))
    return [best and (best.value, best.step, best.epoch) for best in found]


def extremes_after_a_restart(run, *source):
    with tk.Checkpointer(run, marked()) as ckpt:
        ckpt.resume(*source)
        return extremes(ckpt)


def report(run, losses, **options):
    with tk.Checkpointer(run, marked(), **options) as ckpt:
        for step, loss in enumerate(losses, ckpt.resume().step + 1):
            ckpt.maybe_save(step, epoch=step // 2, metrics={"loss": loss})
        return extremes(ckpt)


def test_best_covers_every_report_across_pruning_and_restarts(run):
    expected = [(1, 3, 1), (9, 2, 1)]
    assert report(run, [math.nan, 9, torch.tensor(1.0), 1, 9, 5], keep=[tk.Last(1)], every=2) == expected
    assert steps_in(run) == [6]
    assert in_new_process(extremes_after_a_restart, run) == expected


def test_there_is_no_best_of_what_was_never_a_number(run):
    assert report(run, []) == report(run, [math.nan]) == [None, None]


def test_best_needs_a_mode_that_exists(run):
    with tk.Checkpointer(run, marked()) as ckpt, pytest.raises(tk.UsageError, match="mode"):
        ckpt.best("loss", mode="lowest")


def test_a_rewind_forgets_the_values_that_came_later(run):
    report(run, [5, 4, 1], every=1)
    assert extremes_after_a_restart(run, 2) == [(4, 2, 1), (5, 1, 0)]


def logged(run):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_the_log_has_one_line_for_each_report_saved_or_not_across_restarts(run):
    report(run, [5, 4], every=2, keep=[tk.Last(1)])
    report(run, [3, math.nan, 1], every=2, keep=[tk.Last(1)])
    lines = logged(run)
    assert [(line["step"], line["epoch"]) for line in lines] == [(step, step // 2) for step in range(1, 6)]
    assert [line["metrics"] for line in lines if line["step"] != 4] == [{"loss": loss} for loss in (5, 4, 3, 1)]
    assert all(line["time"] for line in lines)


def test_the_log_is_written_with_each_save(run):
    with tk.Checkpointer(run, marked()) as ckpt:
        ckpt.maybe_save(1, metrics={"loss": 1})
        ckpt.maybe_save(2)
        ckpt.save(3, metrics={"top1": 0.5})
        ckpt.wait()
        assert [line["metrics"] for line in logged(run)] == [{"loss": 1}, {"top1": 0.5}]


@pytest.mark.parametrize("fate", ["deleted", "garbled", "unwritable"])
def test_nothing_depends_on_the_log(run, fate):
    expected = report(run, [1, 5], every=2)
    log = run / "metrics.jsonl"
    log.unlink()
    if fate == "garbled":
        log.write_bytes(b'\xff{"step": 1, "met')
    elif fate == "unwritable":
        log.mkdir()
    with collected_warnings():
        assert report(run, [2, 3], every=2) == expected
    assert steps_in(run) == [2, 4]


def test_a_line_cut_short_by_a_kill_does_not_spoil_the_next(run):
    report(run, [1], every=1)
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 2, "ep')
    report(run, [2], every=1)
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["metrics"] == {"loss": 2}


@pytest.mark.parametrize("background", [True, False])
def test_a_save_and_a_resume_log_one_line_each(run, caplog, background):
    save_steps(run, [1])
    first = tk.find(run).path
    with caplog.at_level(logging.INFO, logger="torchkeep"):
        caplog.clear()
        save_steps(run, [2], keep=[tk.Last(1)], background=background)
    resumed, saved = caplog.messages
    assert str(first) in resumed
    assert str(tk.find(run).path) in saved
    assert re.search(r"[\d.]+ [kMG]?B.*blocked [\d.]+ s.*durable.* [\d.]+ s", saved)


SCRIPT = """
import sys, torch, torchkeep as tk
model = torch.nn.Linear(2, 2)
for rate in (0.1, 0.2):
    keep = [tk.Last(1), tk.Best("val_loss", mode="min")] if rate == 0.2 else None
    with tk.Checkpointer(sys.argv[1], {"model": model}, config={"rate": rate}, keep=keep) as ckpt:
        step = ckpt.resume().step
        model.weight.data.fill_(float("nan") if step else 0)
        ckpt.save(step + 1, metrics={"top1": 0.5})
"""


@pytest.mark.slow
def test_with_no_logging_set_up_each_warning_is_seen_once_and_nothing_else(run):
    ended = subprocess.run([sys.executable, "-c", SCRIPT, run], capture_output=True, text=True, check=True)
    for word in ("rate", "val_loss", "finite|NaN"):
        assert sum(bool(re.search(rf"\b({word})\b", line)) for line in ended.stderr.splitlines()) == 1, ended.stderr
    assert "Saved" not in ended.stdout + ended.stderr.replace("Saved values", "")
