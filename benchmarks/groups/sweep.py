"""`torchkeep ls` over a sweep, as a user waits for it: from the start of Python to the end of the output."""

import subprocess
import sys
from statistics import median

import torch

import torchkeep as tk
from benchmarks.measure import stopwatch
from benchmarks.report import Table, Target
from benchmarks.workload import TINY

CHECKPOINTS, LOGGED_STEPS = 5, 200
TABLE = "the table"


def train(directory, number):
    config = {"lr": 10 ** -(2 + number % 4), "seed": number, "model": {f"setting{n}": n for n in range(30)}}
    keep = [tk.Last(CHECKPOINTS), tk.Best("val_loss", mode="min", pending=CHECKPOINTS)]
    state, every = {"model": torch.nn.Linear(2, 2)}, LOGGED_STEPS // CHECKPOINTS
    with tk.Checkpointer(directory / "checkpoints", state, keep=keep, every=every, config=config) as ckpt:
        for step in range(1, LOGGED_STEPS + 1):
            ckpt.maybe_save(step, metrics={"loss": (1 + number) / step})
    for checkpoint in tk.checkpoints(directory):
        tk.report(directory, checkpoint, {"val_loss": (2 + number) / checkpoint.step})


def run(setup):
    runs, sweep = 3 if setup.size == TINY else 100, setup.directory / "sweep"
    for number in range(runs):
        train(sweep / str(number), number)
    options = {TABLE: [], "--json": ["--json"], "--plot": ["--plot", "loss"]}
    samples = {label: [] for label in options}
    for _ in range(setup.rounds):
        for label, words in options.items():
            elapsed = stopwatch()
            subprocess.run([sys.executable, "-m", "torchkeep", "ls", sweep, *words], check=True, capture_output=True)
            samples[label].append(elapsed())
    title = f"Listing {runs} runs, each with {CHECKPOINTS} checkpoints and as many reports"
    return [Table(title, "ms", samples, [Target(title, median(samples[TABLE]), at_most=1000, unit="ms")])]
