"""An attached Trainer ends with the stock Trainer's weights and log, however often it is interrupted."""

from functools import partial

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

import torchkeep as tk
from tests.runs import steps_in
from tests.sameness import assert_same
from tests.transformers.trainings import assert_exact, causal_lm, crash, masked_lm, outcome, tokenized
from torchkeep.transformers import attach

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
BEST_OF_EPOCHS = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
ARGUMENTS = {
    "plain": {},
    "accumulation": {"gradient_accumulation_steps": 2, "num_train_epochs": 5, "save_steps": 1},
    "workers": {"dataloader_num_workers": 2},
    "persistent workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "evaluation": {**EVALUATING, "eval_on_start": True},
    "all by epochs": {**BEST_OF_EPOCHS, "logging_strategy": "epoch"},
    "logging by epochs": {"save_steps": 1, "logging_strategy": "epoch", "eval_strategy": "epoch"},
    "only the best": {**EVALUATING, "save_strategy": "best", "metric_for_best_model": "loss"},
    "plateau": {**EVALUATING, "lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}},
    "ending mid-epoch": {"max_steps": 13},
    "by length": {"train_sampling_strategy": "group_by_length"},
    "noise and bf16": {"neftune_noise_alpha": 5, "bf16": True, "include_num_input_tokens_seen": "all"},
}


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ARGUMENTS.values(), ids=ARGUMENTS)
def test_a_run_goes_on_exactly(tmp_path, arguments):
    assert_exact(tmp_path, partial(masked_lm, **arguments), crashes=[3, 5, 10])


class Curriculum(TrainerCallback):
    def __init__(self, collator):
        self.harder = lambda: setattr(collator, "mlm_probability", collator.mlm_probability + 0.1)

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step in (1, 5):
            self.harder()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [tokenized, lambda: list(tokenized())], ids=["bare", "wrapped by the Trainer"])
def test_a_collator_keeps_its_own_generator_and_its_rates(tmp_path, rows):
    def build(folder):
        trainer = masked_lm(folder, data=rows(), save_steps=1)
        trainer.data_collator.seed = 7
        trainer.add_callback(Curriculum(trainer.data_collator))
        return trainer

    assert_exact(tmp_path, build, crashes=[2, 5, 7])


PERSISTENT = {**EVALUATING, **ARGUMENTS["persistent workers"], "max_steps": 6}


@pytest.mark.slow
def test_persistent_evaluation_workers_go_on_exactly(tmp_path):
    assert_exact(tmp_path, partial(causal_lm, **PERSISTENT), crashes=[3])


@pytest.mark.slow
def test_persistent_evaluation_workers_that_draw_are_reported(run):
    crash(attach(masked_lm(run, **PERSISTENT)), 3)
    with pytest.raises(tk.InexactWarning, match="evaluation batches are random"):
        outcome(attach(masked_lm(run, **PERSISTENT)))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        rows = list(tokenized(12))
        yield from (rows[index] for index in torch.randperm(len(rows)))


STREAMS = {
    "torch": Stream,
    "datasets": lambda: tokenized(12).to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=4),
}


@pytest.mark.slow
@pytest.mark.parametrize(("stream", "accumulation"), [("torch", 1), ("torch", 4), ("datasets", 2)])
def test_a_stream_goes_on_exactly_in_any_epoch(tmp_path, stream, accumulation):
    def build(folder):
        return masked_lm(
            folder, data=STREAMS[stream](), max_steps=9, save_steps=1, gradient_accumulation_steps=accumulation
        )

    assert_exact(tmp_path, build, crashes=[2, 3, 6, 7])


def stopping_early(folder):
    callbacks = [EarlyStoppingCallback(3, early_stopping_threshold=10.0)]
    return masked_lm(folder, callbacks=callbacks, **EVALUATING, load_best_model_at_end=True)


def test_early_stopping_keeps_its_count_and_its_verdict(tmp_path, caplog):
    stopped = assert_exact(tmp_path, stopping_early, crashes=[5, 7])
    assert stopped.state.global_step == 8

    again = outcome(attach(stopping_early(tmp_path / "run")))
    assert again["step"] == 8
    assert_same(again["weights"], dict(stopped.model.state_dict()))
    assert "nothing is trained. A callback stopped it early" in caplog.text

    going_on = attach(masked_lm(tmp_path / "run", **EVALUATING, load_best_model_at_end=True))
    going_on.train(resume_from_checkpoint=tmp_path / "run")
    assert going_on.state.global_step == 15


class TimeLimit(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.step


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 10])
def test_a_run_that_a_callback_paused_goes_on_exactly(tmp_path, step):
    build = partial(masked_lm, **BEST_OF_EPOCHS)
    expected = outcome(build(tmp_path / "stock"))
    assert outcome(attach(build(tmp_path / "run", callbacks=[TimeLimit(step)])))["step"] == step
    assert steps_in(tmp_path / "run")[-1] == step
    assert_same(outcome(attach(build(tmp_path / "run"))), expected)


def test_a_finished_run_goes_on_from_its_batch_when_it_is_made_longer(tmp_path):
    build = partial(masked_lm, lr_scheduler_type="constant")
    expected = outcome(build(tmp_path / "stock", max_steps=12))
    outcome(attach(build(tmp_path / "run", max_steps=7)))
    with pytest.warns(tk.TorchkeepWarning, match="max_steps.*use a new output_dir"):
        assert_same(outcome(attach(build(tmp_path / "run", max_steps=12))), expected)


def test_a_second_train_does_not_undo_what_was_done_to_the_model(run):
    trainer = attach(masked_lm(run, max_steps=2))
    trainer.train()
    trainer.model.cls.predictions.bias.data.fill_(5)
    with pytest.raises(tk.UsageError, match="has finished, at step 2"):
        trainer.train()
    assert trainer.model.cls.predictions.bias[0] == 5


def test_shorter_epochs_get_the_max_steps_that_completes_them(run):
    crash(attach(masked_lm(run)), 7)
    with pytest.warns(tk.TorchkeepWarning) as warnings:
        crash(attach(masked_lm(run, per_device_train_batch_size=3)), 7)
    assert any("by step 12, but 3 epochs now end at step 14" in str(each.message) for each in warnings)


def test_a_damaged_checkpoint_is_passed_over_by_the_callbacks_too(tmp_path):
    steps_seen = []

    class Witness(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            steps_seen.append(state.global_step)

    expected = outcome(masked_lm(tmp_path / "stock"))
    crash(attach(masked_lm(tmp_path / "run")), 7)
    [weights] = tk.find(tmp_path / "run").path.glob("model*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.warns(tk.TorchkeepWarning, match="Resuming from step 4"):
        assert_same(outcome(attach(masked_lm(tmp_path / "run", callbacks=[Witness()]))), expected)
    assert steps_seen[-1] == 4
