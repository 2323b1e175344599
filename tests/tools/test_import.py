import json

import pytest
import torch
from safetensors.torch import save_file

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.runs import files_in, steps_in, train, training


def by_hand(folder, step, model, optimizer):
    saved = {"model_state_dict": model, "optimizer_state_dict": optimizer, "val_loss": 1 / step, "note": "x"}
    torch.save({**saved, "step": step}, folder / f"ckpt_{step}.pt")


def lightning(folder, step, model, optimizer):
    callbacks = {"ModelCheckpoint": {"monitor": "val_loss", "current_score": torch.tensor(1 / step)}}
    saved = {"state_dict": model, "optimizer_states": [optimizer], "lr_schedulers": [], "callbacks": callbacks}
    for name in (f"epoch=0-step={step}.ckpt", "last.ckpt"):
        torch.save({**saved, "global_step": step}, folder / name)


def trainer(folder, step, model, optimizer):
    (folder := folder / f"checkpoint-{step}").mkdir()
    save_file(model, folder / "model.safetensors")
    torch.save(optimizer, folder / "optimizer.pt")
    said = {"global_step": step, "log_history": [{"step": step, "val_loss": 1 / step}]}
    (folder / "trainer_state.json").write_text(json.dumps(said))


@pytest.mark.parametrize("write", [by_hand, lightning, trainer])
def test_an_imported_run_lists_and_resumes(tmp_path, write):
    (old := tmp_path / "old").mkdir()
    run, state, other = tmp_path / "run", training(), training()
    for step in (2, 16):
        train(state)
        write(old, step, state["model"].state_dict(), state["optimizer"].state_dict())
    before = files_in(old)
    assert torchkeep("import", old, run).status == 0
    assert files_in(old) == before
    assert [(c.step, c.metrics) for c in tk.checkpoints(run)] == [(2, {"val_loss": 0.5}), (16, {"val_loss": 0.0625})]
    with tk.Checkpointer(run, other) as ckpt:
        assert ckpt.resume().step == 16
        ckpt.save(17)
    losses = []
    for each in (state, other):
        torch.manual_seed(0)
        losses.append(train(each))
    assert losses[0] == losses[1]
    assert steps_in(run)[-1] == 17


@pytest.mark.parametrize("keys", [("model_state_dict", "model"), ("model", "model_state_dict")])
def test_two_parts_whose_names_shorten_alike_are_both_imported(tmp_path, keys):
    (old := tmp_path / "old").mkdir()
    saved = {key: torch.nn.Linear(2, 2).state_dict() for key in keys}
    torch.save(saved, old / "step_1.pt")
    assert torchkeep("import", old, tmp_path / "run").status == 0
    imported = tk.read(tmp_path / "run")
    assert all(torch.equal(imported[key]["weight"], saved[key]["weight"]) for key in keys)


def test_a_damaged_file_is_reported_and_the_originals_are_never_replaced(tmp_path):
    (old := tmp_path / "old").mkdir()
    for epoch in range(3):
        torch.save(training()["model"].state_dict(), old / f"epoch_{epoch}.pt")
    (old / "epoch_2.pt").write_bytes((old / "epoch_2.pt").read_bytes()[:900])
    outcome = torchkeep("import", old, tmp_path / "run", "--json")
    assert (outcome.status, [file["name"] for file in outcome.json["skipped"]]) == (1, ["epoch_2.pt"])
    assert steps_in(tmp_path / "run") == [1, 2]
    assert torchkeep("import", old, old, "--force").status == 2
    assert len(files_in(old)) == 3


@pytest.mark.parametrize("stand_in", [torch.empty(0), torch.empty(4, 4, device="meta")], ids=["empty", "meta"])
def test_a_file_with_a_stand_in_for_a_weight_is_not_imported(tmp_path, stand_in):
    (old := tmp_path / "old").mkdir()
    weights = training()["model"].state_dict()
    torch.save(weights, old / "step_1.pt")
    torch.save(weights | {"fc.weight": stand_in}, old / "step_2.pt")
    outcome = torchkeep("import", old, tmp_path / "run", "--json")
    [skipped] = outcome.json["skipped"]
    assert (outcome.status, steps_in(tmp_path / "run")) == (1, [1]) and "fc.weight" in skipped["reason"]


@pytest.mark.parametrize("spelling", ["epoch={}-val_{}=0.50.ckpt", "epoch_{}_{}_0.5.pt"])
def test_files_that_were_kept_for_different_metrics_are_no_second_models(tmp_path, spelling):
    (old := tmp_path / "old").mkdir()
    for epoch, metric in [(0, "loss"), (0, "acc"), (1, "loss"), (2, "acc")]:
        torch.save({"model": training()["model"].state_dict()}, old / spelling.format(epoch, metric))
    imported = torchkeep("import", old, tmp_path / "run", "--json").json["imported"]
    assert [(file["step"], file["entries"]) for file in imported] == [(step, ["model"]) for step in (1, 2, 3)]
