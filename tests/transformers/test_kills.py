"""Real processes are killed with SIGKILL, started again, and end as the stock Trainer does without a break."""

import gc
import os
import shutil
import signal

import pytest
import torch.distributed as dist
from transformers import TrainerCallback

from tests import processes
from tests.ranks import on_ranks
from tests.runs import steps_in
from tests.sameness import assert_same
from tests.transformers.trainings import crash, masked_lm, outcome, scramble_generators, sft, sharded
from torchkeep.storage.local import LocalStore
from torchkeep.transformers import attach

pytestmark = pytest.mark.slow


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Killer(TrainerCallback):
    def __init__(self, moment):
        self.moment = moment

    def on_step_end(self, args, state, control, **kwargs):
        if self.moment == "mid-epoch" and state.global_step == 4:
            die()

    def on_epoch_end(self, args, state, control, **kwargs):
        if self.moment == "at an epoch's end" and state.epoch == 2:
            die()


def die_before_committing(publish, store, path, data):
    if path.startswith("step-00000012"):
        die()
    publish(store, path, data)


def train(build, folder, arguments, moment, attached=True):
    if dist.is_initialized():
        os.environ["MASTER_ADDR"] = "127.0.0.1"  # Accelerate wants one, though the group exists
        arguments = {**arguments, "per_device_train_batch_size": 1}
    if moment == "during a write":
        publish = LocalStore.publish
        LocalStore.publish = lambda *args: die_before_committing(publish, *args)
    trainer = build(folder, **arguments)
    trainer.add_callback(Killer(moment))
    try:
        return outcome(attach(trainer) if attached else trainer)
    except Exception:
        if moment and dist.is_initialized() and dist.get_rank() > 0:  # it has lost rank 0, and torchrun would end it
            die()
        raise


def start(ranks, *args, **kwargs):
    """What each rank returns, or how it died."""
    if ranks > 1:
        return on_ranks(ranks, train, *args, may_die=range(ranks), **kwargs)
    try:
        return [processes.in_new_process(train, *args, **kwargs)]
    except processes.Died as death:
        return [death]


def kill_and_restart(folder, build, ranks, arguments):
    expected = start(ranks, build, folder / "stock", arguments | {"save_strategy": "no"}, None, attached=False)
    for moment in ("mid-epoch", "at an epoch's end", "during a write"):
        death = start(ranks, build, folder / "run", arguments, moment)[0]
        assert death.exitcode == -signal.SIGKILL, moment
    assert steps_in(folder / "run")[-1] == 10
    assert_same(start(ranks, build, folder / "run", arguments, None), expected, folder.name)
    assert not list((folder / "run").glob("checkpoint-*"))


def lose_rank_0s_disk(root):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    rank = dist.get_rank()

    def build(folder):
        best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
        return masked_lm(folder, per_device_train_batch_size=1, num_train_epochs=2, **best)

    def attached():
        return attach(build(root / f"disk{rank}"), replicas=1)

    expected = outcome(build(root / "stock"))
    crash(attached(), 7)
    dist.barrier()
    if rank == 0:
        shutil.rmtree(root / "disk0")
    trainer = attached()
    scramble_generators()
    assert_same(outcome(trainer), expected)


def sharded_sft(folder, **arguments):
    return sharded(sft(folder, **arguments))


CASES = {
    "Trainer": (masked_lm, 1, {}),
    "SFTTrainer": (sft, 1, {}),
    "Trainer with DDP": (masked_lm, 2, {}),
    "SFTTrainer with DDP": (sft, 2, {}),
    "SFTTrainer with FSDP2": (sharded_sft, 2, {}),
}


def go_through_the_cases(folder):
    import trl.trainer.sft_trainer  # noqa: F401  Once, for all the processes to come.

    gc.freeze()
    processes.fork_from_here()
    for name, case in CASES.items():
        kill_and_restart(folder / name, *case)
    on_ranks(2, lose_rank_0s_disk, folder / "replicas")


def test_a_killed_run_ends_as_an_unbroken_one(tmp_path):
    processes.Child(go_through_the_cases, tmp_path).result(580)
