import random
from functools import partial

import numpy as np
import pytest
import torch

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import (
    assert_continues,
    contents,
    marked,
    network,
    refusal,
    resume_elsewhere,
    resumed_mark,
    save_once,
    save_steps,
    steps_in,
    train,
    training,
)
from tests.sameness import assert_same


@pytest.fixture
def saved(run):
    state = training()
    train(state)
    save_once(run, state)
    return contents(state)


@pytest.mark.parametrize("background", [True, False])
def test_a_resumed_run_is_bit_identical(run, background):
    assert_continues(run, training, background=background)


def test_a_fresh_start_is_step_zero_and_changes_nothing(run):
    outcome = resume_elsewhere(run, training)
    assert (outcome.step, outcome.metrics, outcome.path) == (0, {}, None)
    assert_same(outcome.state, outcome.before)


def test_resume_and_listing_tell_step_epoch_metrics_and_path(run):
    metrics = {"loss": 0.1, "top1": torch.tensor(0.5, requires_grad=True), "seen": np.int64(3), "worst": float("inf")}
    with tk.Checkpointer(run, training()) as ckpt:
        ckpt.save(np.int64(7), epoch=2, metrics=metrics)
        metrics["loss"] = 9
    info, outcome = tk.find(run), resume_elsewhere(run, training)
    for told in (info, outcome):
        assert (told.step, told.epoch, told.path.parent) == (7, 2, run)
        assert told.metrics == {"loss": 0.1, "top1": 0.5, "seen": 3, "worst": float("inf")}
    assert "model.fc.weight" in outcome.loaded
    assert not outcome.missing | outcome.unexpected | outcome.mismatched


def test_a_source_is_last_a_step_or_a_path(run):
    save_steps(run, [0, 1, 2])
    path = tk.find(run, 1).path
    assert [resumed_mark(run, source) for source in ("last", 0, path, str(path))] == [2, 0, 1, 1]


def test_a_source_must_exist(tmp_path, run):
    refusal(tk.NotFoundError, run, marked, "last")
    assert "absent" in refusal(tk.NotFoundError, run, marked, initial=tmp_path / "absent")
    save_steps(run, [1])
    assert "77" in refusal(tk.NotFoundError, run, marked, 77)
    assert "absent" in refusal(tk.NotFoundError, run, marked, tmp_path / "absent")


def with_ema():
    return training() | {"ema": network()}


def model_only():
    return {"model": network()}


def deeper():
    state = model_only()
    state["model"].add_module("added", torch.nn.Linear(4, 4))
    return state


@pytest.mark.parametrize(
    ("build", "words"),
    [(with_ema, ["ema"]), (model_only, ["optimizer"]), (partial(training, 10), ["fc.", "(4, 4)", "(10, 4)"])],
)
def test_a_strict_resume_names_what_does_not_fit_and_changes_nothing(run, saved, build, words):
    message = refusal(tk.MismatchError, run, build)
    assert [word for word in [str(run), *words] if word not in message] == []


def test_a_mismatch_does_not_fall_back_to_an_older_checkpoint_that_fits(run):
    state = model_only()
    with tk.Checkpointer(run, state) as ckpt:
        ckpt.save(1)
        state["model"].fc = torch.nn.Linear(4, 10)
        ckpt.save(2)
    refusal(tk.MismatchError, run, model_only)


def test_a_lenient_resume_reports_a_gained_entry(run, saved):
    outcome = resume_elsewhere(run, with_ema, strict=False, warns=True)
    assert outcome.missing == {"ema"}
    assert "ema" in outcome.warnings
    assert_same(outcome.state, saved | {"ema": outcome.before["ema"]})


def test_a_lenient_resume_reports_a_lost_entry_and_a_gained_layer(run, saved):
    outcome = resume_elsewhere(run, deeper, strict=False, warns=True)
    assert outcome.unexpected == {"optimizer"}
    assert outcome.missing == {"model.added.weight", "model.added.bias"}
    assert_same(outcome.state["model"], outcome.before["model"] | saved["model"])


def test_a_lenient_resume_leaves_a_changed_head_and_its_moments_alone(run, saved):
    outcome = resume_elsewhere(run, partial(training, 10), strict=False, warns=True)
    assert outcome.mismatched >= {"model.fc.weight", "model.fc.bias"}
    assert "model.body.weight" in outcome.loaded
    assert "fc." in outcome.report
    body, head = saved["optimizer"][0]["params"][:2], outcome.before["optimizer"][0]["params"][2:]
    assert_same(outcome.state["optimizer"][0]["params"], body + head)


def swapped():
    state = training()
    return {"model": state["optimizer"], "optimizer": state["model"]}


def test_an_entry_of_another_kind_is_a_mismatch(run, saved):
    assert "optimizer" in refusal(tk.MismatchError, run, swapped)


@pytest.mark.parametrize("without", [["optimizer"], "optimizer"])
def test_without_leaves_an_entry_alone(run, saved, without):
    outcome = resume_elsewhere(run, training, without=without)
    assert_same(outcome.state["model"], saved["model"])
    assert [state for _, state in outcome.state["optimizer"][0]["params"]] == [{}] * 4


@pytest.mark.parametrize(("build", "name"), [(with_ema, "ema"), (model_only, "optimizer")])
def test_without_excuses_an_entry_that_one_side_lacks(run, saved, build, name):
    assert_same(resume_elsewhere(run, build, without=[name]).state["model"], saved["model"])


def draw(state):
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()


def test_without_rng_keeps_the_new_processes_generators(run, saved):
    assert set(resume_elsewhere(run, training, without=["rng"], then=draw).result).isdisjoint(draw(None))


def renamed():
    state = training()
    return {"net": state["model"], "adam": state["optimizer"]}


def test_parts_maps_our_entries_to_the_files_and_moments_follow(run, saved):
    outcome = resume_elsewhere(run, renamed, parts={"net": "model", "adam": "optimizer"})
    assert_same(outcome.state, {"net": saved["model"], "adam": saved["optimizer"]})


def test_parts_can_start_a_model_from_the_average(tmp_path, run):
    state = {"model": network(), "ema": network()}
    initial = save_once(tmp_path / "base", state)
    outcome = resume_elsewhere(run, two_networks, initial=initial, parts={"model": "ema", "ema": "ema"})
    assert_same(outcome.state, contents({"model": state["ema"], "ema": state["ema"]}))


def two_networks():
    return {"model": network(), "ema": network()}


def test_a_run_can_start_from_what_save_wrote(tmp_path, run):
    state = model_only()
    tk.save(tmp_path / "one", state)
    outcome = resume_elsewhere(run, model_only, initial=tmp_path / "one")
    assert outcome.step == 0
    assert_same(outcome.state, contents(state))


@pytest.mark.parametrize(
    "options",
    [
        *({"source": source} for source in (-1, 1.5, True, ["last"])),
        *({"without": ["optimiser"]}, {"without": 3}, {"parts": {"nett": "model"}}, {"parts": ["model"]}),
        {"initial": 3},
    ],
    ids=str,
)
def test_bad_resume_arguments_are_refused(run, saved, options):
    with tk.Checkpointer(run, training()) as ckpt, pytest.raises(tk.UsageError):
        ckpt.resume(**options)


class Fussy:
    """Draws random numbers as it saves and loads, and can refuse to load."""

    refusing = False

    def state_dict(self):
        return {"n": 1}

    def load_state_dict(self, state):
        draw(None)
        if self.refusing:
            raise KeyError("not today")


def fussy():
    return {"model": network(), "fussy": Fussy()}


def test_generators_are_restored_after_the_users_load_code(run):
    assert_continues(run, fussy, draw)


def fail_then_recover(run):
    state = fussy()
    state["fussy"].refusing = True
    with tk.Checkpointer(run, state) as ckpt:
        with pytest.raises(tk.MismatchError, match="partly loaded") as raised:
            ckpt.resume()
        assert "fussy" in str(raised.value)
        assert isinstance(raised.value.__cause__, KeyError)
        with pytest.raises(tk.UsageError, match="resume"):
            ckpt.save(2)
        state["fussy"].refusing = False
        ckpt.resume()
        ckpt.save(3)


def test_after_the_users_load_code_raises_saving_is_refused_until_a_resume_succeeds(run):
    save_once(run, fussy())
    in_new_process(fail_then_recover, run)
    assert steps_in(run) == [1, 3]


def test_a_live_run_can_roll_back_to_the_save_in_flight(run):
    state = training()
    with tk.Checkpointer(run, state) as ckpt:
        train(state)
        ckpt.save(1)
        first = train(state)
        for _ in range(2):
            assert ckpt.resume().step == 1
            assert train(state) == first
