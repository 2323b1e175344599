"""Where another tool's files leave room for a wrong guess."""

import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.runs import collected_warnings, network, train, training


def switch(run, state, initial, **options):
    with collected_warnings() as said, tk.Checkpointer(run, state) as ckpt:
        resumed = ckpt.resume(initial=initial, **options)
    return resumed, "\n".join(said)


def test_unnamed_weights_go_to_the_model_and_never_to_one_of_two_equals(run, tmp_path):
    source = network()
    torch.save({"state_dict": source.state_dict()}, tmp_path / "a.pt")
    state = {"teacher": network(), "model": network()}
    switch(run, state, tmp_path / "a.pt")
    assert [torch.equal(module.fc.weight, source.fc.weight) for module in state.values()] == [False, True]
    with pytest.raises(tk.MismatchError, match="teacher and student equally well"):
        switch(run, {"teacher": network(), "student": network()}, tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({"step_100.pt": 100, "step_100_ema.pt": 100, "optim_step_100.pt": 100}, "step_100.pt"),
        ({"step_100.pth": 100, "latest_step.pth": 190}, "latest_step.pth"),
        ({"epoch=1-step=60.ckpt": 60, "last.ckpt": 40}, "epoch=1-step=60.ckpt"),
        ({"epoch_1_step_900.pt": 900, "epoch_2_step_100.pt": 100}, "epoch_2_step_100.pt"),
        ({"model_0004999.pth": 4999, "model_0009999.pth": 9999}, "model_0009999.pth"),
    ],
)
def test_the_furthest_of_a_series_is_taken_and_recommended(run, files, chosen):
    (run / "ckpt").mkdir(parents=True)
    for name, step in files.items():
        torch.save({"model": network().state_dict(), "step": step}, run / "ckpt" / name)
    assert switch(run, {"model": network()}, run / "ckpt")[0].path.name == chosen
    assert f"{chosen}')" in switch(run, {"model": network()}, None)[1]


@pytest.mark.parametrize(
    ("name", "beside", "position"),
    [
        ("ckpt-5000.pt", {}, (5000, 0)),
        ("ckpt_step_10k.pt", {}, (10_000, 0)),
        ("a.pt", {"cur_epoch": 3, "n_iter": 70}, (70, 4)),
        ("epoch_12.pth", {"meta": {"epoch": 12, "iter": 90}}, (90, 12)),
    ],
)
def test_the_position_has_many_spellings(run, tmp_path, name, beside, position):
    torch.save({"model": network().state_dict(), **beside}, tmp_path / name)
    resumed, _ = switch(run, {"model": network()}, tmp_path / name)
    assert (resumed.step, resumed.epoch) == position


def test_another_order_of_parameters_is_pointed_out(run, tmp_path):
    def state(order):
        model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in order})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    torch.save({name: value.state_dict() for name, value in state("kq").items()}, tmp_path / "a.pt")
    assert "another order" in switch(run, state("qk"), tmp_path / "a.pt")[1]


def test_a_scheduler_may_be_pickled_whole_but_not_of_another_class(run, tmp_path):
    def state(kind):
        built = training()
        return {**built, "scheduler": getattr(torch.optim.lr_scheduler, kind)(built["optimizer"], 5)}

    old = state("CosineAnnealingLR")
    train(old)
    old["scheduler"].step()
    torch.save({"model": old["model"].state_dict(), "scheduler": old["scheduler"]}, tmp_path / "a.pt")
    new = state("CosineAnnealingLR")
    switch(run, new, tmp_path / "a.pt")
    assert new["scheduler"].last_epoch == 1
    with pytest.raises(tk.MismatchError, match="not saved from StepLR"):
        switch(run, state("StepLR"), tmp_path / "a.pt")


def test_import_keeps_both_of_two_parts_that_would_get_one_name(tmp_path):
    (tmp_path / "old").mkdir()
    saved = {"state_dict": network().state_dict(), "model": network().state_dict(), "step": 3}
    torch.save(saved, tmp_path / "old" / "last.pt")
    result = torchkeep("import", tmp_path / "old", tmp_path / "run")
    assert result.status == 0
    imported = tk.read(tmp_path / "run")
    for name in ("state_dict", "model"):
        assert torch.equal(imported[name]["fc.weight"], saved[name]["fc.weight"])


def adam_after(steps):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize(
    ("name", "beside", "position"),
    [
        ("0000020.pt", {}, (20, 0)),
        ("G_20.pth", {"iteration": 2}, (20, 0)),
        ("checkpoint-1.pth", {"epoch": 1}, (0, 2)),
        ("checkpoint-20.pth", {"epoch": 1}, (20, 2)),
        ("run_7.pth", {}, (0, 0)),
    ],
)
def test_the_optimizers_count_shows_what_the_number_in_a_name_is(run, tmp_path, name, beside, position):
    torch.save({key: value.state_dict() for key, value in adam_after(20).items()} | beside, tmp_path / name)
    resumed, _ = switch(run, adam_after(0), tmp_path / name)
    assert (resumed.step, resumed.epoch) == position


def test_the_hint_gives_unnamed_weights_to_the_model_that_is_trained(run, tmp_path):
    torch.save({"state_dict": nn.Linear(2, 2).state_dict()}, tmp_path / "a.pt")
    student, optimizer = adam_after(0).values()
    with pytest.raises(tk.MismatchError, match=r"parts=\{'student': 'state_dict'\}"):
        switch(run, {"teacher": nn.Linear(2, 2), "student": student, "optimizer": optimizer}, tmp_path / "a.pt")


def test_a_save_with_a_damaged_sibling_lacks_only_that_entry(run, tmp_path):
    (tmp_path / "old").mkdir()
    for name in ("step_1.pt", "step_1_ema.pt", "step_2.pt"):
        torch.save({"state_dict": nn.Linear(2, 2).state_dict()}, tmp_path / "old" / name)
    (tmp_path / "old/step_2_ema.pt").write_bytes(b"PK")
    resumed, said = switch(run, {"model": nn.Linear(2, 2), "ema": nn.Linear(2, 2)}, tmp_path / "old")
    assert resumed.step == 1
    assert "has nothing for ema." in said
