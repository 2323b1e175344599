"""State that is easy to lose or overwrite without a word."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import contents, refusal, resume_elsewhere, save_once, save_steps, steps_in, train, training
from tests.sameness import assert_same


def test_without_and_parts_apply_to_the_initial_checkpoint_and_not_to_a_restart(run, tmp_path):
    tk.save(tmp_path / "first", {"ema": training()["model"], "other": {"a": 1}})
    options = {"initial": tmp_path / "first", "parts": {"model": "ema"}, "without": ["optimizer", "other"]}
    state = training()
    with tk.Checkpointer(run, state) as ckpt:
        ckpt.resume(**options)
        train(state)
        ckpt.save(3)
    assert_same(resume_elsewhere(run, training, **options).state["model"], contents(state)["model"])
    assert resume_elsewhere(run, training, **options).state["optimizer"][0]["params"][0][1]["step"] == 3


def frozen_backbone():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), nn.Linear(4, 2))
    return model, {"model": tk.subset(model, "1")}


def running_mean_after_resume(run):
    model, state = frozen_backbone()
    tk.Checkpointer(run, state).resume()
    return model[0].running_mean


def test_a_subset_stores_the_buffers_that_training_has_moved(run):
    model, state = frozen_backbone()
    assert list(tk.read(save_once(run / "still", state))["model"]) == ["1.weight", "1.bias"]
    model(torch.randn(8, 4))
    save_once(run, state)
    assert torch.equal(in_new_process(running_mean_after_resume, run), model[0].running_mean)


def test_a_subset_resumes_once_the_right_base_is_loaded(run):
    save_once(run, frozen_backbone()[1])
    model, state = frozen_backbone()
    model[0].weight.data += 1
    with tk.Checkpointer(run, state) as ckpt:
        with pytest.raises(tk.MismatchError, match="another base"):
            ckpt.resume()
        model[0].weight.data -= 1
        assert ckpt.resume().step == 1


def with_best():
    model = nn.Linear(4, 4)
    return {"model": model, "best": dict(model.state_dict())}


def test_an_entry_left_alone_is_not_overwritten_through_another(run):
    save_once(run, with_best())
    outcome = resume_elsewhere(run, with_best, without=["model"])
    assert_same(outcome.state["model"], outcome.before["model"])


@pytest.mark.parametrize("size", [2, 2000])
def test_an_array_in_a_dict_is_restored_in_place_at_any_size(run, size):
    save_once(run, {"stats": {"a": np.ones(size), "b": np.full(size, 2.0)}})
    array = np.zeros(size)
    stats = {"a": array, "b": array}
    tk.Checkpointer(run, {"stats": stats}).resume()
    assert stats["a"] is array
    assert (stats["a"].min(), stats["b"].min()) == (1, 2)


def alternate_heads(run, stop, zero_first):
    torch.manual_seed(0)
    heads = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
    optimizer = torch.optim.AdamW(heads.parameters())
    with tk.Checkpointer(run, {"heads": heads, "optimizer": optimizer}) as ckpt:
        for step in range(ckpt.resume().step, stop):
            if zero_first:
                optimizer.zero_grad(set_to_none=False)
            heads[step % 2](torch.randn(4)).backward()
            optimizer.step()
            if not zero_first:
                optimizer.zero_grad(set_to_none=False)
        ckpt.save(stop)
    return contents(heads)


@pytest.mark.parametrize("zero_first", [False, True])
@pytest.mark.parametrize("stop", [1, 3])
def test_gradients_zeroed_in_place_go_on_stepping_idle_parameters(tmp_path, stop, zero_first):
    unbroken = alternate_heads(tmp_path / "a", 6, zero_first)
    alternate_heads(tmp_path / "b", stop, zero_first)
    assert_same(in_new_process(alternate_heads, tmp_path / "b", 6, zero_first), unbroken)


def nested(gain):
    new = nn.Linear(2, 2)
    parts = {"list": [nn.Linear(2, 2)], "slot": None}
    return {
        "nets": parts
        | {None: {}, "list": {"list": [*parts["list"], new]}, "slot": {"slot": new}, "more": {"more": {"b": new}}}[gain]
    }


@pytest.mark.parametrize("gain", ["list", "slot", "more"])
def test_a_module_gained_inside_a_container_is_missing_and_stays(run, gain):
    save_once(run, nested(None))
    assert f"nets.{gain}" in refusal(tk.MismatchError, run, partial(nested, gain))
    state = nested(gain)
    before = repr(state)
    with pytest.warns(tk.TorchkeepWarning, match="missing"):
        tk.Checkpointer(run, state).resume(strict=False)
    assert repr(state) == before


def test_a_linked_checkpoint_is_not_pruned(run, tmp_path):
    save_steps(tmp_path / "old", [1])
    old = tk.find(tmp_path / "old").path
    run.mkdir()
    (run / old.name).symlink_to(old)
    assert save_steps(run, [2], keep=[tk.Last(1)]) == 1
    assert steps_in(tmp_path / "old") == [1]


def test_a_damaged_manifest_is_named_even_below_the_step_resumed(run):
    save_steps(run, [100, 200])
    save_steps(run, [150], 100)
    (tk.find(run).path / "manifest.json").write_bytes(b"")
    with pytest.warns(tk.TorchkeepWarning, match="step-00000150"):
        assert save_steps(run, []) == 200


def test_maybe_save_is_never_silent_when_the_script_counts_from_zero(run, tmp_path):
    first = save_once(tmp_path / "first", training(), 1000)
    with tk.Checkpointer(run, training(), every=10) as ckpt:
        ckpt.resume(initial=first)
        assert [step for step in range(1, 25) if ckpt.maybe_save(step)] == [10, 20]
    with tk.Checkpointer(run, training(), every=10) as ckpt:
        ckpt.resume(initial=first)
        with pytest.raises(tk.UsageError, match="already at step 20"):
            ckpt.maybe_save(1)
