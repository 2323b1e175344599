import math
import os
import signal

import numpy as np
import pytest
import torch

import torchkeep as tk
from tests.processes import Died, in_new_process
from tests.runs import (
    collected_warnings,
    contents,
    files_in,
    flip_bit,
    mark,
    mark_of,
    marked,
    network,
    resumed_mark,
    save_steps,
    steps_in,
    train,
    training,
)
from tests.sameness import assert_same
from tests.storage.operations import watch

LOWEST = tk.Best("loss", mode="min")
NAN = math.nan


def save_losses(run, losses, keep, *source):
    """Go on with a marked run, one step for each loss. `None` reports nothing."""
    state = marked()
    with tk.Checkpointer(run, state, keep=keep) as ckpt:
        for step, loss in enumerate(losses, ckpt.resume(*source).step + 1):
            mark(state, step)
            ckpt.save(step, metrics=None if loss is None else {"loss": loss})


def wholeness(run):
    return {info.step: info.complete for info in tk.checkpoints(run)}


@pytest.mark.parametrize(
    ("rule", "losses", "kept", "best"),
    [
        (LOWEST, [3, 1, 2, 4], [2, 4], 2),
        (LOWEST, [3, 2, 1], [3], 3),
        (LOWEST, [2, 1, 1, 1], [2, 4], 2),
        (LOWEST, [NAN, 5, NAN, NAN], [2, 4], 2),
        (LOWEST, [None, 5, None, None], [2, 4], 2),
        (LOWEST, [1, 0.0, 1, 1], [2, 4], 2),
        (LOWEST, [torch.tensor(2.0), np.float32(1), torch.tensor(3.0, requires_grad=True), np.int64(4)], [2, 4], 2),
        (tk.Best("loss", mode="max"), [-3, -1, NAN, -1, -2], [2, 5], 2),
        (tk.Best("loss", mode="min", k=2), [3, 1, 2, 2, 5], [2, 3, 5], 2),
        (tk.Best("loss", mode="min", k=3), [NAN, 1, None, 2], [2, 4], 2),
        (tk.Best("loss", mode="min", k=None), [5, 6, 4, 4, NAN, 1, 2, 3], [1, 3, 6, 8], 6),
    ],
)
@pytest.mark.parametrize("restart", [False, True])
def test_best_keeps_the_earlier_of_a_tie_and_never_nan(run, rule, losses, kept, best, restart):
    for part in (losses[:2], losses[2:]) if restart else (losses,):
        save_losses(run, part, [rule])
    assert steps_in(run) == kept
    assert sum(path.is_dir() for path in run.iterdir()) == len(kept)
    assert tk.find(run, "best").step == best


def test_the_best_survives_a_new_process_which_needs_no_rules_to_find_it(run):
    in_new_process(save_losses, run, [2, 1, 3], [LOWEST])
    in_new_process(save_losses, run, [1.5, 4], [LOWEST])
    assert steps_in(run) == [2, 5]
    assert resumed_mark(run, "best") == 2


def test_rules_are_joined_by_union_and_best_follows_the_first(run):
    keep = [tk.Last(2), tk.Best("top1", mode="max"), LOWEST, tk.Every(5)]
    with tk.Checkpointer(run, marked(), keep=keep) as ckpt:
        for step in range(1, 10):
            ckpt.save(step, metrics={"loss": abs(step - 1), "top1": -abs(step - 3)})
    assert steps_in(run) == [1, 3, 5, 8, 9]
    assert tk.find(run, "best").step == 3
    with tk.Checkpointer(run, marked(), keep=[LOWEST]) as ckpt:
        assert ckpt.resume("best").step == 1


def test_the_best_loads_as_weights_and_resumes_without_its_optimizer(run):
    state = training()
    with tk.Checkpointer(run, state, keep=[LOWEST]) as ckpt:
        ckpt.save(1, metrics={"loss": 1})
        expected = contents(state["model"])
        train(state)
        ckpt.save(2, metrics={"loss": 2})
    model, fresh = network(), training()
    tk.load_weights(model, tk.find(run, "best"))
    assert_same(contents(model), expected, "loaded")
    with tk.Checkpointer(run, fresh) as ckpt:
        assert ckpt.resume("best", without=["optimizer"]).metrics == {"loss": 1}
    assert_same(contents(fresh["model"]), expected, "resumed")


def test_best_without_a_best_rule_is_refused(run):
    save_losses(run, [1, 2], [tk.Last(2)])
    with pytest.raises(tk.UsageError, match="Best"):
        tk.find(run, "best")
    with tk.Checkpointer(run, marked()) as ckpt, pytest.raises(tk.UsageError, match="Best"):
        ckpt.resume("best")


def test_there_is_no_best_while_every_value_is_nan(run):
    with collected_warnings():
        save_losses(run, [NAN, NAN], [LOWEST])
    assert tk.find(run, "best") is None
    with tk.Checkpointer(run, marked()) as ckpt, pytest.raises(tk.NotFoundError):
        ckpt.resume("best")


def test_a_damaged_best_gives_way_to_the_next_best(run):
    save_losses(run, [2, 1, 3], [tk.Best("loss", mode="min", k=2)])
    flip_bit(tk.find(run, "best").path / "weights.safetensors")
    assert resumed_mark(run, "best", warns=True) == 1


def test_a_best_left_behind_by_a_rewind_no_longer_counts(run):
    keep = [tk.Last(3), LOWEST]
    save_losses(run, [5, 4, 1], keep)
    save_losses(run, [3, 6, 7, 8], keep, 1)
    assert steps_in(run) == [2, 3, 4, 5]
    assert tk.find(run, "best").metrics == {"loss": 3}


def test_maybe_save_saves_what_a_best_rule_would_keep(run):
    saved = []
    for losses in ([3, 4, 2], [2, NAN, 5, 1]):
        with tk.Checkpointer(run, marked(), keep=[LOWEST]) as ckpt:
            start = ckpt.resume().step + 1
            saved += [ckpt.maybe_save(step, metrics={"loss": loss}) for step, loss in enumerate(losses, start)]
    assert saved == [True, False, True, False, False, False, True]
    assert steps_in(run) == [7]


def test_maybe_save_saves_a_runner_up_while_there_is_room_for_it(run):
    with tk.Checkpointer(run, marked(), keep=[tk.Best("loss", mode="min", k=2)]) as ckpt:
        saved = [ckpt.maybe_save(step, metrics={"loss": loss}) for step, loss in enumerate([1, 5, 6, 3, 3], 1)]
    assert saved == [True, True, False, True, False]
    assert steps_in(run) == [1, 4]


def test_a_record_reported_after_the_save_of_its_step_is_kept(run):
    with tk.Checkpointer(run, marked(), keep=[LOWEST], every=1) as ckpt:
        for step, loss in enumerate([2, 1, 3], 1):
            ckpt.maybe_save(step)
            ckpt.maybe_save(step, metrics={"loss": loss})
    assert steps_in(run) == [2, 3]


@pytest.mark.parametrize("reports", [1, 6])
def test_a_monitored_name_that_never_arrives_gets_one_warning_listing_those_that_did(run, reports):
    with collected_warnings() as messages, tk.Checkpointer(run, marked(), keep=tk.Best("val_loss", mode="min")) as ckpt:
        for step in range(reports):
            ckpt.save(step, metrics={"valid/loss": 1.0, "top1": 0.5})
    (message,) = messages
    assert all(name in message for name in ("val_loss", "valid/loss", "top1"))


def test_a_monitored_name_that_arrives_now_and_then_gets_no_warning(run):
    for first in ({"loss": 1.0}, {}):
        with tk.Checkpointer(run, marked(), keep=[LOWEST]) as ckpt:
            start = ckpt.resume().step
            ckpt.save(start + 1, metrics=first)
            for step in range(start + 2, start + 7):
                ckpt.save(step, metrics={"rate": 0.1})
    assert steps_in(run) == [1, 12]


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ([0, 5, 10, 15, 20, 25], [10, 20, 25]),
        ([7, 14, 21, 28, 35, 36], [14, 21, 35, 36]),
        ([45, 46, 50, 51], [45, 50, 51]),
        ([0, 1, 9], [9]),
    ],
)
def test_every_keeps_the_first_at_or_after_each_positive_multiple(run, steps, kept):
    for step in steps:
        save_steps(run, [step], keep=[tk.Every(10)])
    assert steps_in(run) == kept


def test_a_checkpoint_is_thinned_once_no_rule_wants_it_whole(run):
    keep = [tk.Last(2), tk.Every(2, entries=["weights"]), LOWEST]
    save_losses(run, [5, 1, 5, 5, 5], keep)
    assert wholeness(run) == {2: True, 4: True, 5: True}
    save_losses(run, [5], keep)
    assert wholeness(run) == {2: True, 4: False, 5: True, 6: True}
    thin = tk.find(run, 4)
    before = files_in(thin.path)
    save_losses(run, [0], keep)
    assert wholeness(run) == {2: False, 4: False, 6: True, 7: True}
    assert sum(path.is_dir() for path in run.iterdir()) == 4
    assert (list(thin.entries), thin.metrics, files_in(thin.path)) == (["weights"], {"loss": 5}, before)
    assert not [name for name in before if name.startswith(("notes", "rng"))]
    assert tk.read(thin.path)["weights"].eq(4).all()


def test_the_entries_of_several_rules_are_joined_and_shrink_as_rules_let_go(run):
    keep = [tk.Every(2, entries=["weights"]), tk.Best("loss", mode="min", entries=["notes"])]
    save_losses(run, [5, 1, 5], keep)
    assert mark_of(tk.read(tk.find(run, "best").path)) == 2
    assert set(tk.find(run, 2).entries) == {"weights", "notes"}
    save_losses(run, [0], keep)
    assert set(tk.find(run, 2).entries) == {"weights"}


def test_a_thinned_checkpoint_loads_and_is_resumed_only_on_request(run):
    state = training()
    with tk.Checkpointer(run, state, keep=[tk.Every(2, entries=["model"])]) as ckpt:
        ckpt.save(2)
        expected = contents(state["model"])
        train(state)
        ckpt.save(3)
    model, fresh = network(), training()
    tk.load_weights(model, tk.find(run, 2))
    assert_same(contents(model), expected, "loaded")
    flip_bit(tk.find(run).path / "model.safetensors")
    with tk.Checkpointer(run, fresh) as ckpt:
        with pytest.raises(tk.DamagedError):
            ckpt.resume()
        with pytest.raises(tk.MismatchError, match="optimizer"):
            ckpt.resume(2)
        assert ckpt.resume(2, without=["optimizer", "rng"]).step == 2
    assert_same(contents(fresh["model"]), expected, "resumed")


def test_a_thinned_step_that_is_saved_again_after_a_rewind_is_the_new_one(run):
    keep = [LOWEST, tk.Every(2, entries=["weights"])]
    save_losses(run, [1, 5, 5], keep)
    save_losses(run, [4, 4], keep, 1)
    assert wholeness(run) == {1: True, 2: False, 3: True}
    assert tk.find(run, 2).metrics == {"loss": 4}


def test_thinning_does_not_pass_damage_off_as_sound_or_stop_training(run):
    keep = [tk.Last(2), tk.Every(2, entries=["weights"])]
    save_steps(run, [2, 3], keep=keep)
    path = tk.find(run, 2).path
    flip_bit(path / "weights.safetensors")
    with collected_warnings():
        save_steps(run, [5, 7], keep=keep)
    assert tk.find(run).step == 7
    with pytest.raises(tk.DamagedError):
        tk.read(tk.find(run, 2).path)


def test_an_entry_to_keep_that_the_state_lacks_is_refused(run):
    with pytest.raises(tk.UsageError, match=r"(?s)wieghts.*weights"):
        save_steps(run, [1], keep=[tk.Every(1, entries=["wieghts"])])
    assert steps_in(run) == []


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("poison", [NAN, math.inf])
def test_the_last_finite_checkpoint_stays_while_the_weights_are_not_finite(run, poison, background):
    state = training()
    options = {"keep": [tk.Last(2)], "background": background}
    with collected_warnings() as messages, tk.Checkpointer(run, state, **options) as ckpt:
        for step in range(1, 7):
            if step == 3:
                state["model"].fc.weight.data[1, 2] = poison
            ckpt.save(step)
    assert len(messages) == 1
    assert steps_in(run) == [2, 5, 6]
    with collected_warnings(), tk.Checkpointer(run, state, **options) as ckpt:
        ckpt.resume()
        ckpt.save(7)
        ckpt.wait()
        assert steps_in(run) == [2, 6, 7]
        state["model"].fc.weight.data.zero_()
        ckpt.save(8)
    assert steps_in(run) == [7, 8]


def test_an_infinite_buffer_or_value_is_no_sign_of_divergence(run):
    model = network()
    model.register_buffer("mask", torch.full((2,), -math.inf))
    with tk.Checkpointer(run, {"model": model, "best": {"loss": torch.tensor(math.inf)}}, keep=[tk.Last(1)]) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
    assert steps_in(run) == [2]


@pytest.mark.parametrize("earlier", [[], [1]])
def test_of_two_live_jobs_the_second_to_commit_is_stopped_and_destroys_nothing(run, earlier):
    save_steps(run, earlier)
    with tk.Checkpointer(run, marked(), keep=[tk.Last(1)], background=False) as ckpt:
        ckpt.resume()
        in_new_process(save_steps, run, [2, 3])
        before = files_in(run)
        for step in (4, 5):
            with pytest.raises(tk.StorageError, match="job"):
                ckpt.save(step)
    assert files_in(run) == before
    assert resumed_mark(run) == 3


def die_while_writing(run):
    watch(run, lambda kind, path: str(path).endswith(".safetensors") and os.kill(os.getpid(), signal.SIGKILL))
    save_steps(run, [2])


def test_a_killed_job_blocks_nobody(run):
    save_steps(run, [1])
    with pytest.raises(Died):
        in_new_process(die_while_writing, run)
    assert save_steps(run, [2]) == 1
    assert steps_in(run) == [1, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: tk.Best("loss", mode="lowest"),
        lambda: tk.Best(None, mode="min"),
        lambda: tk.Best("loss", mode="min", k=0),
        lambda: tk.Best("loss", mode="min", k=1.5),
        lambda: tk.Every(0),
        lambda: tk.Every(1e4),
        lambda: tk.Every(10, entries=[]),
        lambda: tk.Every(10, entries=[1]),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(make):
    with pytest.raises(tk.UsageError):
        make()


def test_a_best_that_has_rotted_pushes_out_no_good_checkpoint(run):
    keep = [tk.Best("loss", mode="min")]
    with tk.Checkpointer(run, marked(), keep=keep) as ckpt:
        ckpt.save(1, metrics={"loss": 0.1})
        ckpt.save(2, metrics={"loss": 0.5})
    flip_bit(tk.find(run, 1).path / "weights.safetensors")
    with tk.Checkpointer(run, marked(), keep=keep) as ckpt:
        ckpt.resume()
        ckpt.save(3, metrics={"loss": 0.9})
        ckpt.wait()
        assert steps_in(run) == [1, 2, 3]
        assert ckpt.maybe_save(4, metrics={"loss": 0.2})


def test_a_pruned_checkpoint_is_no_rival(run):
    with tk.Checkpointer(run, marked(), keep=[tk.Best("loss", mode="min")]) as ckpt:
        for step, loss in [(1, 0.3), (2, 0.1), (2, 0.9)]:
            ckpt.save(step, metrics={"loss": loss})
        assert ckpt.maybe_save(3, metrics={"loss": 0.5})


def test_rules_may_come_in_an_omegaconf_list_as_from_hydra(run):
    from omegaconf import OmegaConf

    rules = [tk.Last(1), tk.Every(2, entries=["weights"]), tk.Best("loss", mode="min", k=1)]
    with tk.Checkpointer(run, marked(), keep=OmegaConf.create(rules, flags={"allow_objects": True})) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, metrics={"loss": step})
    assert [checkpoint.step for checkpoint in tk.checkpoints(run)] == [1, 2, 4, 5]
