"""A file for each entry, `step=` and `epoch=`, the evidence that corrects a convention, and nested layouts."""

import pytest
import torch
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

import torchkeep as tk
from tests.checkpoint.test_switching import advance, by_iteration, dicts, trained, two_models, with_schedule, write
from tests.checkpoint.test_switching_choices import switch
from tests.cli.commands import torchkeep
from tests.runs import collected_warnings, contents, network, save_once, training
from tests.sameness import assert_same
from tests.weights.test_matching import under


def test_each_entry_may_be_a_bare_file_of_its_own(run, tmp_path):
    old, new = trained(by_iteration), by_iteration()
    initial = {name: write(tmp_path / f"{at}.pt", old[name].state_dict()) for at, name in enumerate(old)}
    extras = {"counts": {"tokens": 0}, "center": torch.zeros(2)}
    initial |= {"counts": write(tmp_path / "c.pt", {"tokens": 9}), "center": write(tmp_path / "t.pt", torch.ones(2))}
    resumed, _ = switch(run, new | extras, initial, step=4)
    assert (resumed.step, resumed.report.missing) == (4, [])
    assert_same(extras, {"counts": {"tokens": 9}, "center": torch.ones(2)})
    assert advance(new) == advance(old)


def test_the_optimizer_s_file_gives_the_step_and_another_step_is_pointed_out(run, tmp_path):
    old, new = trained(two_models), two_models()
    main = write(tmp_path / "a.pt", dicts(old, net="model", optimizer="optimizer") | {"step": 4})
    text = write(tmp_path / "b.pt", dicts(old, net="text") | {"step": 2})
    resumed, said = switch(run, new, {"text": text, "model": main, "optimizer": main})
    assert (resumed.step, resumed.path) == (4, main) and "b.pt is at step 2" in said
    assert advance(new) == advance(old)


def test_a_teacher_s_step_is_not_the_run_s_and_an_entry_without_a_file_is_left_alone(run, tmp_path):
    source, state = trained(), training() | {"teacher": network()}
    path = write(tmp_path / "teacher" / "step_900.pt", dicts(source, model="model", optimizer="optimizer"))
    before = contents(state["model"])
    resumed, said = switch(run, state, {"teacher": path.parent})
    assert (resumed.step, resumed.report.missing) == (0, ["model", "optimizer"])
    assert_same((contents(state["teacher"]), contents(state["model"])), (contents(source["model"]), before))
    assert "initial= gives no state for: model, optimizer" in said


def test_two_modules_may_start_from_the_same_weights(run, tmp_path):
    source, state = network(), {"student": network(), "teacher": network(), "ema": network()}
    switch(run, state, dict.fromkeys(state, write(tmp_path / "a.pt", source.state_dict())))
    assert_same(contents(state), dict.fromkeys(state, contents(source)))


def test_entries_may_come_from_runs_of_torchkeep(run, tmp_path):
    old, new, teacher = trained(), training(), network()
    old["data"], new["data"] = (tk.resumable(DataLoader(range(8))) for _ in range(2))
    list(old["data"])
    save_once(tmp_path / "a", old, step=4)
    generator = torch.get_rng_state()
    tk.save(tmp_path / "b", teacher)
    initial = dict.fromkeys([*old, "rng"], tmp_path / "a") | {"teacher": tmp_path / "b"}
    resumed, _ = switch(run, new | {"teacher": (own := network())}, initial)
    assert (resumed.step, resumed.epoch, new["data"].epoch) == (4, 1, 1)
    assert_same(contents(own), contents(teacher))
    assert_same(
        [contents(new[name]) for name in ("model", "optimizer")],
        [contents(old[name]) for name in ("model", "optimizer")],
    )
    assert_same(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("initial", "options", "error", "words"),
    [
        ({}, {}, tk.UsageError, "one for each entry"),
        ({"model": 5}, {}, tk.UsageError, "one for each entry"),
        ({"modle": "a.pt"}, {}, tk.UsageError, "'modle' is not an entry"),
        ({"model": "a.pt", "optimizer": "a.pt"}, {}, tk.MismatchError, "has nothing for optimizer"),
        ({"model": "a.pt", "scheduler": "a.pt"}, {}, tk.MismatchError, "has nothing for scheduler"),
        ({"model": "a.pt", "optimizer": "absent.pt"}, {}, tk.NotFoundError, "absent.pt"),
        ("a.pt", {"step": -1}, tk.UsageError, "step= must be a whole number"),
        ("a.pt", {"epoch": 1.5}, tk.UsageError, "epoch= must be a whole number"),
        (None, {"step": 5}, tk.UsageError, r"resume\(1000\)"),
    ],
)
def test_a_wrong_argument_is_refused_and_changes_nothing(run, tmp_path, monkeypatch, initial, options, error, words):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.pt", dicts(trained(), model="model"))
    state = with_schedule()
    before = contents(state)
    with pytest.raises(error, match=words):
        switch(run, state, initial, **options)
    assert_same(contents(state), before)


@pytest.mark.parametrize("kind", ["file", "mapping", "run"])
def test_step_and_epoch_correct_the_first_start_and_no_restart(run, tmp_path, kind):
    def build():
        return training() | {"data": tk.resumable(DataLoader(range(8)))}

    initial = write(tmp_path / "step_70.pt", dicts(trained(), model="model", optimizer="optimizer") | {"epoch": 9})
    if kind == "mapping":
        initial = {"model": initial}
    elif kind == "run":
        initial = save_once(tmp_path / "other", build(), step=70)
    state = build()
    with collected_warnings(), tk.Checkpointer(run, state) as ckpt:
        resumed = ckpt.resume(initial=initial, step=0, epoch=2)
        assert (resumed.step, resumed.epoch, state["data"].epoch) == (0, 2, 2)
        list(state["data"])
        ckpt.save(8)
    resumed, said = switch(run, build(), initial, step=0, epoch=2)
    assert (resumed.step, resumed.epoch, said) == (8, 3, "")


def test_the_step_of_one_of_the_run_s_own_checkpoints_cannot_be_changed(run):
    path = save_once(run, training(), step=5)
    with tk.Checkpointer(run, training()) as ckpt, pytest.raises(tk.UsageError, match="step= and epoch="):
        ckpt.resume(path, step=9)


@pytest.mark.parametrize(
    ("name", "counters", "updates", "scheduled", "position"),
    [
        ("a.pt", {"epoch": 3}, 24, 3, (0, 3)),
        ("a.pt", {"epoch": 2}, 24, 3, (0, 3)),
        ("epoch_3.pt", {}, 24, 3, (0, 3)),
        ("a.pt", {"epoch": 3}, 24, None, (0, 3)),  # by the loader's length
        ("a.pt", {"epoch": 2}, 24, None, (0, 3)),
        ("a.pt", {"epoch": 3}, 24, 24, (24, 3)),
        ("a.pt", {"epoch": 2}, 24, 24, (24, 3)),
        ("a.pt", {"last_epoch": 2}, 24, None, (0, 3)),
        ("a.pt", {"iteration": 23}, 24, 24, (24, 0)),
        ("step_23.pt", {}, 24, None, (24, 0)),
        ("a.pt", {"iteration": 24}, 24, 25, (24, 0)),  # a scheduler that is stepped once before training
        ("a.pt", {"iteration": 96}, 24, 24, (96, 0)),  # gradient accumulation
        ("a.pt", {}, 12, 24, (0, 0)),  # each of two ranks steps the scheduler
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_torch_s_own_counts_win_over_a_convention(run, tmp_path, name, counters, updates, scheduled, position):
    old, new = training(), training() | {"data": tk.resumable(DataLoader(range(8)))}
    advance(old, updates)
    if scheduled is not None:
        old["scheduler"], new["scheduler"] = StepLR(old["optimizer"], 5), StepLR(new["optimizer"], 5)
        for _ in range(scheduled):
            old["scheduler"].step()
    path = write(tmp_path / name, {key: value.state_dict() for key, value in old.items()} | counters)
    resumed, _ = switch(run, new, path)
    assert (resumed.step, resumed.epoch) == position and new["data"].epoch == resumed.epoch


@pytest.mark.filterwarnings("ignore:Detected call of", "ignore:The epoch parameter")
def test_a_scheduler_that_is_told_the_epoch_is_no_evidence_that_it_counts_from_1(run, tmp_path):
    state = with_schedule()
    for epoch in range(3):
        state["scheduler"].step(epoch)
    path = write(tmp_path / "a.pt", dicts(state, model="model", scheduler="scheduler") | {"epoch": 2})
    assert switch(run, with_schedule(), path)[0].epoch == 3


def composer(model, optimizer, scheduler):
    state = {
        "model": {f"module.{name}": value for name, value in model.items()},
        "optimizers": {"Adam": optimizer},
        "schedulers": {"MultiStepLR": scheduler},
        "timestamp": {"iteration": 0, "epoch": 2, "batch": 4, "batch_in_epoch": 0},
        "train_metrics": {"Accuracy": {"state_dict": {"tp": torch.ones(1)}}},
    }
    return {"rng": [{"torch": torch.get_rng_state()}], "state": state}


def detectron(model, optimizer, scheduler):
    trainer = {"iteration": 3, "hooks": {"LRScheduler": scheduler}, "_trainer": {"optimizer": optimizer}}
    return {"model": model, "trainer": trainer, "epoch": 1}


def grouped(model, optimizer, scheduler):
    groups = {"models": {"model": model}, "optimizers": {"optimizer": optimizer}, "schedulers": [scheduler]}
    settings = {"optimizer": {"name": "adam"}, "scheduler": {"name": "steps"}, "step": 900}
    return {"config": settings, "checkpoint": groups | {"progress": {"step": 4, "epoch": 1}}}


@pytest.mark.parametrize("layout", [composer, detectron, grouped])
def test_nested_state_resumes_imports_and_converts(run, tmp_path, layout):
    old, new, imported = trained(with_schedule), with_schedule(), with_schedule()
    path = write(tmp_path / "old" / "a.pt", layout(*(value.state_dict() for value in old.values())))
    resumed, _ = switch(run, new, path)
    assert (resumed.step, resumed.epoch, resumed.report.missing) == (4, 2, [])

    assert torchkeep("import", tmp_path / "old", tmp_path / "imported", "--json").status == 0
    without = [name for name in tk.read(tmp_path / "imported") if name not in imported]
    assert switch(tmp_path / "imported", imported, None, without=without)[0].step == 4
    tk.convert(path, tmp_path / "out.safetensors")
    assert_same(sorted(tk.read(tmp_path / "out.safetensors")), sorted(old["model"].state_dict()))
    assert advance(new) == advance(imported) == advance(old)


def test_import_names_all_that_it_leaves_out_however_deep(run, tmp_path):
    state = trained(with_schedule)
    write(tmp_path / "old" / "a.pt", composer(*(value.state_dict() for value in state.values())))
    write(tmp_path / "bare" / "a.pt", under("", state["model"]) | {"note": "x", "step": 4})
    [nested] = torchkeep("import", tmp_path / "old", run, "--json").json["imported"]
    [bare] = torchkeep("import", tmp_path / "bare", tmp_path / "other", "--json").json["imported"]
    assert nested["entries"] == ["model", "optimizer", "scheduler"]
    assert (nested["left_out"], bare["left_out"]) == (["rng", "state.timestamp", "state.train_metrics"], ["note"])
