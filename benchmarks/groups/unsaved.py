"""What the watch for unsaved state adds to a save of transformers' GPT-2, with AdamW and a scheduler."""

import warnings
from statistics import mean
from unittest import mock

import torch

import torchkeep as tk
from benchmarks.measure import stopwatch
from benchmarks.report import Table, Target
from torchkeep.state.unsaved import UnsavedWatch

SAVES = 20
FIRST, LATER, BLOCKED = "the watch, at a run's first save", "the watch, at later saves", "the whole save"


def training(size):
    from transformers import GPT2Config, GPT2LMHeadModel, get_cosine_schedule_with_warmup

    shape = {"n_positions": size.context, "n_embd": size.width, "n_layer": size.depth, "n_head": size.width // 64}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=size.vocabulary, **shape))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return {"model": model, "optimizer": optimizer, "scheduler": get_cosine_schedule_with_warmup(optimizer, 5, 100)}


def train_step(state):
    tokens = torch.randint(state["model"].config.vocab_size, (1, 8))
    state["model"](tokens, labels=tokens).loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def run(setup):
    """The watch is timed inside real saves, since it is far smaller than the difference between two of them."""
    state, watching, blocked = training(setup.size), [], []
    warn_of_losses = UnsavedWatch.warn_of_losses

    def timed(*arguments):
        elapsed = stopwatch()
        warn_of_losses(*arguments)
        watching.append(elapsed())

    with (
        warnings.catch_warnings(),
        mock.patch.object(UnsavedWatch, "warn_of_losses", timed),
        tk.Checkpointer(setup.directory / "unsaved", state, keep=[tk.Last(1)]) as ckpt,
    ):
        warnings.simplefilter("error", tk.InexactWarning)
        for step in range(1, SAVES + 1):
            train_step(state)
            elapsed = stopwatch()
            ckpt.save(step)
            blocked.append(elapsed())
            ckpt.wait()

    samples = {FIRST: watching[:1], LATER: watching[1:], BLOCKED: blocked}
    target = Target(f"Watching for unsaved state, mean of {SAVES} saves", mean(watching), at_most=2, unit="ms")
    return [Table("Watching transformers' GPT-2 for unsaved state", "ms", samples, [target])]
