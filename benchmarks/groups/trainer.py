"""How long a save holds up Hugging Face's Trainer: from the end of a step to the start of the next."""

import time
from functools import partial

from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.utils import logging

import torchkeep as tk
from benchmarks.measure import interleave, stopwatch
from benchmarks.report import Table, Target, ratio
from torchkeep.transformers import attach

OURS, THEIRS = "attach(trainer)", "The stock Trainer"
OPTIONS = {OURS: {}, "attach(trainer, overlap=True)": {"overlap": True}}


class Gaps(TrainerCallback):
    def __init__(self, setup, is_attached):
        self.setup, self.is_attached, self.gaps = setup, is_attached, []

    def on_step_end(self, args, state, control, **kwargs):
        self.elapsed = stopwatch()

    def on_step_begin(self, args, state, control, **kwargs):
        if not state.global_step:
            return
        self.gaps.append(self.elapsed())
        # Stands for the training between two saves, behind which a write ends.
        while self.is_attached and tk.find(args.output_dir, state.global_step) is None:
            time.sleep(0.05)
        self.setup.settle()
        control.should_training_stop = len(self.gaps) == 2


def blocked(setup, model, label, directory):
    gaps = Gaps(setup, is_attached=label in OPTIONS)
    arguments = TrainingArguments(directory, max_steps=10, save_steps=1, use_cpu=True, disable_tqdm=True)
    tokens = [{"input_ids": [1, 2], "labels": [1, 2]}] * 80
    trainer = Trainer(model, arguments, train_dataset=tokens, callbacks=[gaps])
    trainer.remove_callback(PrinterCallback)
    if label in OPTIONS:
        attach(trainer, **OPTIONS[label])
    trainer.train()
    first, later = gaps.gaps
    return {("blocked", label): later, ("blocked", f"{label}, first save"): first}


def run(setup):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    size = setup.size
    shape = {"n_positions": size.context, "n_embd": size.width, "n_layer": size.depth, "n_head": size.width // 64}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=size.vocabulary, **shape))
    samples = interleave(setup, [partial(blocked, setup, model, label) for label in (*OPTIONS, THEIRS)])["blocked"]
    targets = [Target(f"Blocked: {THEIRS} / {label}", ratio(samples, THEIRS, label), at_least=8) for label in OPTIONS]
    return [Table("Time blocked in Hugging Face's Trainer", "ms", samples, targets)]
