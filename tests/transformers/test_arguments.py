"""`attach` follows the `TrainingArguments`, takes a `Checkpointer`'s options, and refuses what cannot work."""

import os
import signal
from datetime import timedelta

import pytest
from transformers import AutoModelForMaskedLM, AutoTokenizer, Trainer, TrainerCallback

import torchkeep as tk
from tests.runs import steps_in
from tests.sameness import assert_same
from tests.transformers.trainings import crash, masked_lm, outcome
from torchkeep.transformers import attach

EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}


@pytest.mark.parametrize(
    ("arguments", "options", "steps"),
    [
        ({"save_steps": 4}, {}, [4, 8, 10]),
        ({"save_steps": 0.5}, {}, [5, 10]),
        ({"save_strategy": "epoch"}, {}, [5, 10]),
        ({"save_strategy": "no"}, {}, []),
        ({"save_total_limit": 2}, {}, [8, 10]),
        ({}, {"every": 7}, [7, 10]),
        ({"save_strategy": "no"}, {"every": timedelta(hours=1)}, [10]),
        ({"save_total_limit": 1}, {"keep": [tk.Every(3)]}, [3, 6, 9, 10]),
    ],
)
def test_which_steps_are_saved_and_kept(run, arguments, options, steps):
    outcome(attach(masked_lm(run, num_train_epochs=2, **arguments), **options))
    assert steps_in(run) == steps


@pytest.mark.parametrize("greater_is_better", [False, True])
def test_the_best_step_stays_and_is_loaded_at_the_end(run, greater_is_better):
    arguments = {"greater_is_better": greater_is_better, "load_best_model_at_end": True, "save_total_limit": 1}
    trainer = attach(masked_lm(run, max_steps=7, **EVALUATING, **arguments))
    ended = outcome(trainer)
    losses = {line["step"]: line["eval_loss"] for line in ended["history"] if "eval_loss" in line}
    best_step = (max if greater_is_better else min)(losses, key=losses.get)

    best = tk.find(run, "best")
    assert steps_in(run) == sorted({best_step, 7})
    assert (best.step, best.metrics["eval_loss"]) == (best_step, losses[best_step])
    assert trainer.state.best_model_checkpoint == str(best.path)
    assert_same(ended["weights"], dict(tk.read(best)["model"]))


def test_a_long_wait_for_the_first_evaluation_is_no_reason_to_warn(run):
    outcome(attach(masked_lm(run, **EVALUATING | {"eval_steps": 6}, max_steps=6, logging_steps=1)))
    assert tk.find(run, "best").step == 6


def test_an_export_has_the_config_and_the_tokenizer(run, tmp_path):
    trainer = attach(masked_lm(run, max_steps=3, **EVALUATING, load_best_model_at_end=True, save_steps=1))
    weights = outcome(trainer)["weights"]
    tk.convert(tk.find(run, "best"), tmp_path / "export", to="hf")
    assert_same(dict(AutoModelForMaskedLM.from_pretrained(tmp_path / "export").state_dict()), weights)
    assert AutoTokenizer.from_pretrained(tmp_path / "export")("w1 w2") == trainer.processing_class("w1 w2")


def test_save_model_still_writes_an_ordinary_folder(run):
    trainer = attach(masked_lm(run, max_steps=2))
    weights = outcome(trainer)["weights"]
    trainer.save_model()
    assert_same(dict(AutoModelForMaskedLM.from_pretrained(run).state_dict()), weights)
    assert outcome(attach(masked_lm(run, max_steps=2)))["step"] == 2
    assert type(trainer).__name__ == "Trainer"


def test_save_only_model_leaves_the_optimizer_out_and_a_resume_says_so(run):
    crash(attach(masked_lm(run, save_only_model=True)), 3)
    assert "optimizer" not in tk.read(run)
    with pytest.warns(tk.InexactWarning, match="save_only_model=True"):
        assert outcome(attach(masked_lm(run)))["step"] == 15


def test_a_signal_saves_and_stops_and_the_mirror_brings_the_run_back(tmp_path):
    class Preemption(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 7:
                os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(tk.Preempted) as stop:
        outcome(attach(masked_lm(tmp_path / "lost", callbacks=[Preemption()]), mirror=tmp_path / "mirror"))
    assert stop.value.step == 7
    resumed = outcome(attach(masked_lm(tmp_path / "new"), mirror=tmp_path / "mirror"))
    assert_same(resumed, outcome(masked_lm(tmp_path / "stock")))


def test_the_checkpoints_may_lie_elsewhere_than_the_output(tmp_path):
    crash(attach(masked_lm(tmp_path / "output"), tmp_path / "run"), 3)
    assert steps_in(tmp_path / "run") == [2]
    assert not list((tmp_path / "output").iterdir())


@pytest.mark.parametrize("flag", [True, False])
def test_a_flag_for_resuming_changes_nothing(run, flag):
    for steps in (2, 2):
        trainer = attach(masked_lm(run, max_steps=steps))
        trainer.train(resume_from_checkpoint=flag)
    assert (trainer.state.global_step, steps_in(run)) == (2, [2])
    assert len(tk.checkpoints(run, abandoned=True)) == 1


def test_a_path_in_the_run_goes_back_and_one_outside_only_starts_it(tmp_path):
    crash(attach(masked_lm(tmp_path / "a")), 7)
    fourth, starts = str(tk.find(tmp_path / "a", 4).path), []

    class Witness(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            starts.append(state.global_step)

    for folder in "bbaa":
        attach(masked_lm(tmp_path / folder, callbacks=[Witness()])).train(resume_from_checkpoint=fourth)
    assert starts == [4, 15, 4, 4]


class OwnLoop(Trainer):
    def _inner_training_loop(self, **arguments):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": OwnLoop}, r"OwnLoop has its own _inner_training_loop\(\). Use a Checkpointer"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size.*Set the batch size"),
        ({"ignore_data_skip": True}, "ignore_data_skip.*Leave it out"),
        ({"optim": "galore_adamw_layerwise"}, "galore_adamw_layerwise.*Choose another"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_on(run, arguments, message):
    with pytest.raises(tk.UnsupportedError, match=message):
        attach(masked_lm(run, **arguments))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every="),
        ({"keep": 3}, "`keep` takes rules"),
        ({"state": {"model": {}}}, "saves itself"),
        ({"miror": "elsewhere"}, r"attach\(\) has no option miror.* mirror"),
    ],
)
def test_a_bad_option_is_refused_before_training(run, options, message):
    with pytest.raises(tk.UsageError, match=message):
        attach(masked_lm(run), **options)


def test_advice_is_for_a_user_of_the_trainer(run):
    crash(attach(masked_lm(run), state={"mine": {"count": 1}}), 3)
    with pytest.raises(tk.MismatchError, match=r"pass strict=False to attach\(\)"):
        outcome(attach(masked_lm(run)))
    with pytest.warns(tk.InexactWarning, match="mine"):
        assert outcome(attach(masked_lm(run), strict=False))["step"] == 15
