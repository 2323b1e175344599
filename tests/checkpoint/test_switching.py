"""A half-finished run goes on from the files that its own hand-written code left behind."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import torchkeep as tk
from tests.runs import (
    collected_warnings,
    contents,
    files_in,
    network,
    refusal,
    resume_elsewhere,
    save_once,
    training,
)
from tests.sameness import assert_same
from tests.weights.test_matching import assert_holds, assert_loads, named, under


def advance(state, steps=4):
    """The same batches and dropout in every process, since these files hold no random state."""
    torch.manual_seed(0)
    scaler = state.get("scaler") or torch.amp.GradScaler("cpu", enabled=False)
    losses = []
    for _ in range(steps):
        state["optimizer"].zero_grad()
        output = state["model"](torch.randn(8, 4))
        loss = (state["text"](output) if "text" in state else output).square().mean()
        scaler.scale(loss).backward()
        scaler.step(state["optimizer"])
        scaler.update()
        if "scheduler" in state:
            state["scheduler"].step()
        losses.append((loss.item(), scaler.get_scale()))
    return losses


def trained(build=training):
    state = build()
    advance(state)
    return state


def dicts(state, **entries):
    return {theirs: state[ours].state_dict() for theirs, ours in entries.items()}


def write(path, file):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(file, path)
    return path


def assert_goes_on(run, build, state, *source, **options):
    outcome = resume_elsewhere(run, build, *source, then=advance, warns=True, **options)
    assert outcome.result == advance(state)
    return outcome


class Polynomial:
    def __init__(self, optimizer):
        self.optimizer, self.config, self.count = optimizer, {"power": 0.9, "warmup": {"steps": 2}}, 0

    def step(self):
        self.count += 1
        for group in self.optimizer.param_groups:
            group["lr"] = 0.01 * (1 - self.count / 20) ** self.config["power"]

    def state_dict(self):
        return {"config": self.config, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


def by_iteration():
    model = network()
    groups = [{"params": model.body.parameters()}, {"params": []}, {"params": model.fc.parameters()}]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    return {"model": model, "optimizer": optimizer, "scheduler": Polynomial(optimizer), "scaler": scaler}


def test_the_step_comes_from_the_name_and_not_from_the_run_s_length(run, tmp_path):
    state = trained(by_iteration)
    file = dicts(state, optimizer="optimizer", scheduler="scheduler", scaler="scaler")
    file |= {"model_state_dict": under("module.", state["model"]), "max_iter": 80_000}
    path = write(tmp_path / "ckpt" / "step00000004.pth", file)
    assert_loads(network(), path, state["model"])
    outcome = assert_goes_on(run, by_iteration, state, path)
    assert (outcome.step, outcome.epoch, str(outcome.path)) == (4, 0, str(path))
    assert "model_state_dict" in outcome.warnings and "step 4" in outcome.warnings


def test_what_the_file_lacks_is_said_in_one_warning_and_is_no_error(run, tmp_path):
    path = write(tmp_path / "latest.pth", dicts(trained(by_iteration), model="model", optimizer="optimizer"))
    with pytest.warns(tk.TorchkeepWarning) as caught, tk.Checkpointer(run, by_iteration()) as ckpt:
        resumed = ckpt.resume(path)
    [message] = [str(warning.message) for warning in caught]
    assert "scheduler" in message and "scaler" in message
    assert {"scheduler", "scaler"} <= set(resumed.report.missing)
    assert (resumed.step, resumed.epoch) == (0, 0)


def by_named_group(reverse=False, grown=False):
    model = network()
    if grown:
        model.extra = nn.Linear(4, 4)
    groups = [
        {"params": [parameter], "name": f"engine.{name}", "lr": np.float64(0.001) * (1 + len(name))}
        for name, parameter in model.named_parameters()
    ]
    return {"model": model, "optimizer": torch.optim.AdamW(groups[::-1] if reverse else groups)}


@pytest.mark.parametrize("reverse", [False, True])
def test_the_latest_of_an_unpadded_series_resumes_with_groups_matched_by_name(run, tmp_path, reverse):
    state = by_named_group()
    for step in (8, 96, 100):
        advance(state)
        write(tmp_path / "ckpt" / f"save_step_{step}.pth", dicts(state, state_dict="model", optimizer="optimizer"))
    assert assert_goes_on(run, partial(by_named_group, reverse), state, tmp_path / "ckpt").step == 100


def test_named_groups_keep_their_state_when_the_model_has_grown(run, tmp_path):
    state = trained(by_named_group)
    path = write(tmp_path / "save_step_4.pth", dicts(state, state_dict="model", optimizer="optimizer"))
    build = partial(by_named_group, reverse=True, grown=True)
    assert "extra" in refusal(tk.MismatchError, run, build, path)
    outcome = resume_elsewhere(run, build, path, strict=False, warns=True)
    moments = {group["name"]: group["params"][0][1] for group in outcome.state["optimizer"]}
    expected = {group["name"]: group["params"][0][1] for group in contents(state["optimizer"])}
    assert_same({name: moments[name] for name in expected}, expected)
    assert moments["engine.extra.weight"] == {}


def test_an_ema_resumes_from_a_file_of_its_own(run, tmp_path):
    ema, state = network(), training() | {"ema": network()}
    path = write(tmp_path / "ema_ckpt" / "save_step_4.pth", {"state_dict": ema.state_dict()})
    before = contents(state["model"])
    with pytest.warns(tk.TorchkeepWarning), tk.Checkpointer(run, state) as ckpt:
        assert ckpt.resume(path, parts={"ema": "state_dict"}, without=["model", "optimizer"]).step == 4
    assert_holds(state["ema"], ema)
    assert_same(contents(state["model"]), before)


@pytest.mark.parametrize(("entry", "prefix"), [("state_dict", ""), ("module", "_forward_module."), (None, "")])
def test_a_lightning_deepspeed_or_bare_file_is_a_start(run, tmp_path, entry, prefix):
    source = network()
    weights = under(prefix, source)
    path = write(tmp_path / "model.ckpt", {entry: weights} if entry else weights)
    assert_loads(network(), path, source)
    outcome = resume_elsewhere(run, training, initial=path, warns=True)
    assert_same(outcome.state["model"], contents(source))
    assert outcome.step == 0 and "optimizer" in outcome.missing


def two_models(outputs=4):
    model, text = network(outputs), named(projection=nn.Linear(outputs, 2))
    optimizer = torch.optim.AdamW([{"params": model.parameters()}, {"params": text.parameters()}], lr=0.01)
    return {"model": model, "text": text, "optimizer": optimizer}


def write_two_models(path, state):
    file = dicts(state, optimizer_state_dict="optimizer", language="text") | {"step": 4}
    return write(path, file | {"model_state_dict": under("module.", state["model"])})


def test_two_models_with_one_optimizer_resume_and_parts_maps_the_unusual_name(run, tmp_path):
    state = trained(two_models)
    path = write_two_models(tmp_path / "latest_v2.pth", state)
    assert assert_goes_on(run, two_models, state, path, parts={"text": "language"}).step == 4
    assert "absent" in refusal(tk.TorchkeepError, run, two_models, path, parts={"text": "absent"})


def test_an_optimizer_that_no_longer_fits_is_an_error_or_else_skipped_whole(run, tmp_path):
    state = trained(two_models)
    path = write_two_models(tmp_path / "latest.pth", state)
    build, parts = partial(two_models, 7), {"text": "language"}
    assert "(7, 4)" in refusal(tk.MismatchError, run, build, path, parts=parts)
    outcome = resume_elsewhere(run, build, path, parts=parts, strict=False, warns=True)
    assert_same(outcome.state["model"]["body.weight"], state["model"].body.weight.detach())
    assert all(moments == {} for group in outcome.state["optimizer"] for _, moments in group["params"])
    assert outcome.step == 4 and "optimizer" in outcome.warnings


def test_two_subtrees_of_another_model_are_inherited(tmp_path):
    tower = named(encoder=network(), projection_layer=nn.Linear(4, 2))
    path = write(tmp_path / "a.pth", {"model_state_dict": under("module.", named(atlas_tower=tower, text=network()))})
    model = named(backbone=named(encoder=network(), decoder=network()), projection_layer=nn.Linear(4, 2))
    rename = {"atlas_tower.encoder": "backbone.encoder", "atlas_tower.projection_layer": "projection_layer"}
    tk.load_weights(model, path, rename=rename, only=list(rename.values()))
    assert_holds(nn.Sequential(model.backbone.encoder, model.projection_layer), tower)


def write_epoch(folder, state, kind, epoch):
    file = dicts(state, net="model", optimizer="optimizer")
    file |= {"epoch": epoch, "accuracy": np.float64(0.8125), "acc_d": {"iou": {"acc": np.float32(0.5), "epoch": 1}}}
    return write(folder / f"model_2021-11-05-09-30-{epoch:02}_{kind}_0.8125_{epoch}.pkl", file)


def test_a_file_s_epoch_is_the_last_finished_and_a_folder_resumes_from_last(run, tmp_path):
    state = trained()
    write_epoch(tmp_path / "old", state, "best", 3)
    advance(state)
    path = write_epoch(tmp_path / "old", state, "last", 6)
    assert_loads(network(), path, state["model"])
    outcome = assert_goes_on(run, training, state, tmp_path / "old")
    assert (outcome.step, outcome.epoch) == (0, 7)


def with_sgd():
    model = network()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)}


def test_the_best_file_goes_on_with_a_fresh_optimizer_of_another_kind(run, tmp_path):
    state = trained()
    path = write_epoch(tmp_path, state, "best", 3)
    assert "optimizer" in refusal(tk.MismatchError, run, with_sgd, path)
    fresh = with_sgd()
    fresh["model"].load_state_dict(state["model"].state_dict())
    assert assert_goes_on(run, with_sgd, fresh, path, without=["optimizer"]).epoch == 4


def shuffled():
    sampler = DistributedSampler(range(12), num_replicas=1, rank=0)
    return DataLoader(range(12), batch_size=4, sampler=sampler)


def test_a_loader_goes_on_at_the_file_s_epoch(run, tmp_path):
    path = write_epoch(tmp_path, trained(), "last", 2)
    loader, plain = tk.resumable(shuffled()), shuffled()
    with pytest.warns(tk.TorchkeepWarning), tk.Checkpointer(run, training() | {"data": loader}) as ckpt:
        assert ckpt.resume(path).epoch == 3
    assert (loader.epoch, loader.position) == (3, 0)
    plain.sampler.set_epoch(3)
    assert_same(list(loader), list(plain))
    assert loader.epoch == 4


def with_schedule():
    state = training()
    return state | {"scheduler": torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [2, 5])}


@pytest.mark.parametrize(
    "names",
    [
        ("model", "optimizer", "lr_scheduler", "global_step"),
        ("state_dict", "optim", "scheduler", "iteration"),
        ("model_state_dict", "optimizer_state_dict", "scheduler_state_dict", "step"),
        ("net", "opt", "sched", "iter"),
    ],
)
def test_common_entry_names_are_recognised(run, tmp_path, names):
    state = trained(with_schedule)
    file = dict(zip(names, [*(entry.state_dict() for entry in state.values()), 4], strict=True))
    assert assert_goes_on(run, with_schedule, state, write(tmp_path / "resnet50.pth", file)).step == 4


def test_initial_is_used_once_and_the_old_files_are_left_alone(run):
    path = write(run / "ckpt" / "save_step_4.pth", dicts(trained(), state_dict="model", optimizer="optimizer"))
    before, state = files_in(path.parent), training()
    with tk.Checkpointer(run, state, keep=[tk.Last(1)]) as ckpt:
        with pytest.warns(tk.TorchkeepWarning):
            assert ckpt.resume(initial=path).step == 4
        for step in (8, 12):
            advance(state)
            ckpt.save(step)
    outcome = resume_elsewhere(run, training, initial=path, then=advance)
    assert (outcome.step, outcome.result) == (12, advance(state))
    assert files_in(path.parent) == before


@pytest.mark.parametrize("name", ["save_step_4.pth", "last.ckpt", "checkpoint-4/pytorch_model.bin"])
def test_a_run_directory_with_only_another_tool_s_files_says_how_to_go_on(run, name):
    write(run / name, dicts(trained(), state_dict="model", optimizer="optimizer"))
    outcome = resume_elsewhere(run, training, warns=True)
    assert (outcome.step, outcome.path) == (0, None)
    assert "initial=" in outcome.warnings and name.partition("/")[0] in outcome.warnings
    with collected_warnings():
        save_once(run, training())
    assert resume_elsewhere(run, training).step == 1


def test_other_files_in_a_run_directory_get_no_warning(run):
    run.mkdir()
    (run / "notes.txt").write_text("first try")
    assert resume_elsewhere(run, training).path is None
