"""How long a save holds up a Lightning fit: from the end of a batch to the start of the next."""

import logging
import warnings
from functools import partial

import lightning.pytorch as pl
import torch

from benchmarks import workload
from benchmarks.measure import interleave, stopwatch
from benchmarks.report import Table, Target, ratio
from torchkeep.lightning import KeepCheckpoint

OURS, THEIRS = "KeepCheckpoint", "ModelCheckpoint"


class Idle(pl.LightningModule):
    """Holds the state and computes nothing, since a parameter without a gradient is left alone."""

    def __init__(self, state):
        super().__init__()
        self.model, self.optimizer = state["model"], state["optimizer"]
        self.automatic_optimization = False

    def configure_optimizers(self):
        return self.optimizer

    def training_step(self, batch, index):
        self.optimizers().step()


class Gaps(pl.Callback):
    """Lightning calls checkpoint callbacks last, so each save falls within a gap."""

    def __init__(self, setup):
        self.setup_of_run, self.elapsed, self.gaps = setup, None, []

    def on_train_batch_end(self, *args):
        self.elapsed = stopwatch()

    def on_train_batch_start(self, trainer, *args):
        if self.elapsed is not None:
            self.gaps.append(self.elapsed())
            # Stands for the training between two saves. Asking for the path waits for a write in the background.
            if not trainer.checkpoint_callback.best_model_path:
                raise RuntimeError("Nothing was saved between two batches.")
            self.setup_of_run.settle()


def blocked(setup, state, label, build, directory):
    gaps = Gaps(setup)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", callbacks=[gaps, build(directory)], max_epochs=1, **quiet)
    trainer.fit(Idle(state), torch.utils.data.DataLoader(range(3)))
    first, later = gaps.gaps
    return {("blocked", label): later, ("blocked", f"{label}, first save"): first}


def run(setup):
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    state = workload.trained(setup.size)
    builders = {
        OURS: partial(KeepCheckpoint, every=1),
        THEIRS: partial(pl.callbacks.ModelCheckpoint, every_n_train_steps=1, save_top_k=-1),
    }
    samples = interleave(setup, [partial(blocked, setup, state, *each) for each in builders.items()])["blocked"]
    target = Target(f"Blocked: {THEIRS} / {OURS}", ratio(samples, THEIRS, OURS), at_least=4)
    return [Table("Time blocked in a Lightning fit", "ms", samples, [target])]
