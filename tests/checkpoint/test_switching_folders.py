"""A whole folder of another tool's files goes on from its furthest sound save, with all the files of that save."""

import copy
import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

import torchkeep as tk
from tests.checkpoint.test_switching import advance, by_iteration, by_named_group, dicts, two_models, write, write_epoch
from tests.checkpoint.test_switching_choices import switch
from tests.cli.commands import torchkeep
from tests.ranks import on_ranks
from tests.runs import contents, network, training
from tests.sameness import assert_same
from tests.weights.test_matching import under


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_weight(path, tensor):
    data = bytearray(path.read_bytes())
    data[data.index(tensor.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)


def test_a_runner_s_folder_goes_on_from_its_ckpt_subfolder(run, tmp_path):
    old, new = by_iteration(), by_iteration()
    for step in (4, 8):
        advance(old)
        file = dicts(old, optimizer="optimizer", scheduler="scheduler", scaler="scaler", model_state_dict="model")
        write(tmp_path / "old" / "ckpt" / f"step{step:08}.pth", file | {"max_iter": 80_000})
    assert switch(run, new, tmp_path / "old")[0].step == 8
    assert advance(new) == advance(old)


class ListEma:
    def __init__(self, model):
        self.decay, self.num_updates = 0.9, 0
        self.shadow_params = [value.detach().clone() for value in model.parameters() if value.requires_grad]

    def update(self, model):
        self.num_updates += 1
        trainable = [value for value in model.parameters() if value.requires_grad]
        for shadow, value in zip(self.shadow_params, trainable, strict=True):
            shadow.lerp_(value.detach(), 1 - min(self.decay, self.num_updates / (10 + self.num_updates)))

    def as_model(self, model):
        averaged = copy.deepcopy(model)
        trainable = [value for value in averaged.parameters() if value.requires_grad]
        for value, shadow in zip(trainable, self.shadow_params, strict=True):
            value.data.copy_(shadow)
        return averaged


def staged():
    state = by_named_group()
    state["model"].body.bias.requires_grad_(False)
    return state, ListEma(state["model"])


def write_stage(folder):
    """Return what the state and the average were at each step that was saved."""
    (state, ema), saved = staged(), {}
    for step in range(1, 11):
        advance(state, 1)
        ema.update(state["model"])
        if step in (8, 10):
            file = dicts(state, state_dict="model", optimizer="optimizer")
            averaged = ema.as_model(state["model"])
            write(folder / "ckpt" / f"save_step_{step}.pth", file)
            write(folder / "ema_ckpt" / f"save_step_{step}.pth", file | {"state_dict": under("module.", averaged)})
            saved[step] = contents(state), copy.deepcopy(vars(ema)), averaged
    return saved


@pytest.mark.parametrize("given", [".", "ckpt", "ckpt/save_step_10.pth", "mapping"])
def test_a_listed_average_comes_from_the_folder_beside(run, tmp_path, given):
    expected, expected_ema, _ = write_stage(tmp_path / "old")[10]
    state, ema = staged()
    initial = tmp_path / "old" / given
    if given == "mapping":
        initial = dict.fromkeys(state, tmp_path / "old" / "ckpt") | {"ema": tmp_path / "old" / "ema_ckpt"}
    resumed, said = switch(run, state | {"ema": tk.attributes(ema, "shadow_params", "num_updates")}, initial)
    assert (resumed.step, resumed.report.missing) == (10, [])
    assert_same((contents(state), vars(ema)), (expected, expected_ema))
    assert "ema.num_updates is set to the step" in said


def test_every_form_of_average_is_filled(run, tmp_path):
    from torch_ema import ExponentialMovingAverage

    _, expected, averaged = write_stage(tmp_path / "old")[10]
    model = staged()[0]["model"]
    by_name = {name: value.detach().clone() for name, value in model.named_parameters()}
    forms = network(), AveragedModel(network()), ExponentialMovingAverage(model.parameters(), 0.9), by_name
    for form in (*forms, tk.attributes(listed := ListEma(model))):
        switch(run, {"model": model, "ema": form}, tmp_path / "old")
    module, wrapper, library, _ = forms
    for weights in (module.state_dict(), wrapper.module.state_dict(), by_name):
        assert_same(dict(weights), dict(averaged.state_dict()))
    assert_same(library.shadow_params, [value.detach() for value in averaged.parameters()])
    assert_same(vars(listed), expected)
    assert wrapper.n_averaged == library.num_updates == 10


def test_an_average_that_is_saved_in_its_own_form_keeps_its_own_count(run, tmp_path):
    state, ema = staged()
    ema.update(state["model"])
    write(tmp_path / "old" / "step_7.pt", dicts(state, model="model"))
    write(tmp_path / "old" / "ema_step_7.pt", vars(ema))
    new, new_ema = staged()
    switch(run, new | {"ema": tk.attributes(new_ema)}, tmp_path / "old")
    assert_same(vars(new_ema), vars(ema))


@pytest.mark.parametrize("as_mapping", [False, True])
@pytest.mark.parametrize("folder", ["ckpt", "ema_ckpt"])
@pytest.mark.parametrize("harm", ["cut", "flip", "delete"])
def test_harm_to_either_file_takes_both_back_to_the_save_before(run, tmp_path, harm, folder, as_mapping):
    saved = write_stage(tmp_path / "old")
    path = tmp_path / "old" / folder / "save_step_10.pth"
    if harm == "flip":
        flip_a_weight(path, tk.read(path)["state_dict"].popitem()[1])
    else:
        {"cut": cut_short, "delete": os.remove}[harm](path)
    state, ema = staged()[0], network()
    initial = tmp_path / "old"
    if as_mapping:
        initial = dict.fromkeys(state, initial / "ckpt") | {"ema": initial / "ema_ckpt"}
    resumed, said = switch(run, state | {"ema": ema}, initial)
    assert_same((resumed.step, contents(state), contents(ema)), (8, saved[8][0], contents(saved[8][2])))
    assert "save_step_10.pth" in said or (harm, folder) == ("delete", "ckpt")


def _resume_with_an_average_on_rank_0(run, old):
    state, ema = staged()
    state["model"] = nn.parallel.DistributedDataParallel(state["model"])
    average = tk.attributes(ema) if torch.distributed.get_rank() == 0 else None
    resumed, _ = switch(run, state | {"ema": tk.per_rank(average)}, old)
    return resumed.step, contents(state["model"].module), vars(ema)


@pytest.mark.slow
def test_damage_that_only_rank_0_meets_takes_all_ranks_back(run, tmp_path):
    saved = write_stage(tmp_path / "old")
    flip_a_weight(tmp_path / "old" / "ema_ckpt" / "save_step_10.pth", saved[10][2].fc.weight)
    first, second = on_ranks(2, _resume_with_an_average_on_rank_0, run, tmp_path / "old")
    assert_same(first, (8, saved[8][0]["model"], saved[8][1]))
    assert_same(second[:2], first[:2])


def write_pair(folder, state, step, name, text_too=True):
    file = dicts(state, optimizer_state_dict="optimizer") | {"model_state_dict": under("module.", state["model"])}
    write(folder / name, file | {"step": step})
    if text_too:
        write(folder / f"text_encoder_{name}", {"step": step, "model_state_dict": under("module.", state["text"])})


@pytest.mark.parametrize("entry", ["text_encoder", "text", "language"])
def test_a_second_model_comes_from_the_file_of_the_same_step(run, tmp_path, entry):
    old = two_models()
    for step, name in [(4, "step_4.pth"), (8, "step_8.pth"), (12, "latest_step.pth")]:
        advance(old)
        write_pair(tmp_path / "old", old, step, name)
    new = two_models()
    named = {"model": new["model"], entry: new["text"], "optimizer": new["optimizer"]}
    assert switch(run, named, tmp_path / "old")[0].step == 12
    assert advance(new) == advance(old)


def test_a_latest_whose_sibling_is_stale_is_passed_over(run, tmp_path):
    old, new = two_models(), two_models()
    advance(old)
    write_pair(tmp_path / "old", old, 4, "step_4.pth")
    write_pair(tmp_path / "old", old, 4, "latest_step.pth")
    expected = contents(old)
    advance(old)
    write_pair(tmp_path / "old", old, 8, "latest_step.pth", text_too=False)
    resumed, said = switch(run, new, tmp_path / "old")
    assert_same((resumed.step, contents(new)), (4, expected))
    assert "latest_step.pth is further, but has nothing for text" in said
    assert switch(run, training() | {"optimizer": None}, tmp_path / "old")[0].step == 8


def test_each_optimizer_of_a_gan_comes_from_its_own_model_s_file(run, tmp_path):
    def gan():
        pairs = {"g": training(), "d": training()}
        return {f"{kind}_{side}": pair[kind] for side, pair in pairs.items() for kind in pair}, pairs

    old, pairs = gan()
    for side, pair in pairs.items():
        advance(pair)
        write(
            tmp_path / "old" / f"{side.upper()}_4.pth", dicts(pair, model="model", optimizer="optimizer") | {"step": 4}
        )
    new, _ = gan()
    assert switch(run, new, tmp_path / "old")[0].step == 4
    assert_same(contents(new), contents(old))


def test_a_copy_of_the_model_goes_to_no_other_module(run, tmp_path):
    model, teacher = network(), network()
    for name in ("iter_8.pth", "best_miou_iter_8.pth", "other_iter_8.pth"):
        write(tmp_path / "old" / name, {"state_dict": model.state_dict()})
    before = contents(teacher)
    resumed, _ = switch(run, {"model": network(), "teacher": teacher}, tmp_path / "old")
    assert (resumed.path.name, resumed.report.missing) == ("iter_8.pth", ["teacher"])
    assert_same(contents(teacher), before)


def test_a_file_that_is_named_is_taken_whatever_lies_beside_it(run, tmp_path):
    average, model = network(), network()
    write(tmp_path / "step_8.pt", {"model": network().state_dict()})
    switch(run, {"model": model}, write(tmp_path / "step_8_ema.pt", average.state_dict()))
    assert_same(contents(model), contents(average))


@pytest.mark.parametrize(("best", "chosen", "epoch"), [(8, "best", 9), (6, "last", 7), (3, "last", 7)])
def test_the_best_is_taken_if_it_is_further_than_the_last(run, tmp_path, best, chosen, epoch):
    write_epoch(tmp_path / "old", training(), "last", 6)
    write_epoch(tmp_path / "old", training(), "best", best)
    resumed, _ = switch(run, training(), tmp_path / "old")
    assert chosen in resumed.path.name and resumed.epoch == epoch


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({"a.pt": {"step": 30}, "b.pt": {"step": 20}}, "a.pt"),
        ({"step_9.pt": {"step": 9}, "step_2.pt": {"step": 12}}, "step_2.pt"),
        ({"checkpoint.pth.tar": {"epoch": 5}, "model_best.pth.tar": {"epoch": 4}}, "checkpoint.pth.tar"),
        ({"step_9.pt": {}, "pretrained.pt": {"step": 90_000}, "data.pkl": None}, "step_9.pt"),
        ({"last.ckpt": {"step": 9, "epoch": 0}, "last-v1.ckpt": {"step": 19, "epoch": 1}}, "last-v1.ckpt"),
        ({"ep1.pt": {"step": 150, "epoch": 2}, "last.pt": {"step": 160, "epochs_completed": 2}}, "last.pt"),
    ],
)
def test_contents_decide_which_is_furthest(run, tmp_path, files, chosen):
    for name, counters in files.items():
        write(tmp_path / "old" / name, np.arange(3) if counters is None else dicts(training(), net="model") | counters)
    assert switch(run, {"model": network()}, tmp_path / "old")[0].path.name == chosen


def test_a_latest_with_no_step_is_placed_by_its_optimizer_or_else_pointed_out(run, tmp_path):
    state = training()
    for name in ("step_4.pt", "latest.pt"):
        advance(state)
        write(tmp_path / "old" / name, dicts(state, model="model", optimizer="optimizer"))
        write(tmp_path / "bare" / name, state["model"].state_dict())
    resumed, said = switch(run, training(), tmp_path / "old")
    assert (resumed.path.name, resumed.step) == ("latest.pt", 8)
    resumed, said = switch(run, training(), tmp_path / "bare")
    assert resumed.step == 4 and "latest.pt has no step" in said


def test_weights_alone_are_taken_only_if_nothing_more_is_wanted(run, tmp_path):
    state, folder = training(), tmp_path / "old" / "checkpoints"
    advance(state)
    whole = {"state_dict": state["model"].state_dict(), "optimizer_states": [state["optimizer"].state_dict()]}
    write(folder / "epoch=0-step=4.ckpt", whole | {"global_step": 4})
    weights = {"state_dict": network().state_dict(), "global_step": 6}
    write(folder / "trainstep_checkpoints" / "epoch=1-step=6.ckpt", weights)
    resumed, said = switch(run, training(), tmp_path / "old")
    assert resumed.step == 4 and "step=6.ckpt is further, but has nothing for optimizer" in said
    assert switch(run, training(), tmp_path / "old", without=["optimizer"])[0].step == 6


@pytest.mark.parametrize("written", [0, 1, 2, "half"])
def test_a_trainer_folder_that_a_kill_cut_short_is_passed_over(run, tmp_path, written):
    state = training()
    for step in (4, 8):
        advance(state)
        (folder := tmp_path / "old" / f"checkpoint-{step}").mkdir(parents=True)
        save_file(state["model"].state_dict(), folder / "model.safetensors")
        torch.save(state["optimizer"].state_dict(), folder / "optimizer.pt")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "epoch": step / 4}))
    if written == "half":
        cut_short(folder / "trainer_state.json")
    else:
        for name in ["model.safetensors", "optimizer.pt", "trainer_state.json"][written:]:
            (folder / name).unlink()
    resumed, said = switch(run, training(), tmp_path / "old")
    assert (resumed.step, resumed.epoch) == (4, 1) and "checkpoint-8" in said


@pytest.mark.parametrize("harm", ["cut", "flip"])
def test_a_folder_with_nothing_sound_is_an_error_and_changes_nothing(run, tmp_path, harm):
    for step in (1, 2):
        path = write(tmp_path / "old" / f"step_{step}.pt", (model := network()).state_dict())
        cut_short(path) if harm == "cut" else flip_a_weight(path, model.fc.weight)
    state = training()
    before = contents(state)
    with pytest.raises(tk.DamagedError, match="step_2"):
        switch(run, state, tmp_path / "old")
    assert_same(contents(state), before)


def test_a_model_that_has_changed_is_an_error_and_no_reason_to_go_back(run, tmp_path):
    write(tmp_path / "old" / "step_1.pt", network(7).state_dict())
    write(tmp_path / "old" / "step_2.pt", network(4).state_dict())
    with pytest.raises(tk.MismatchError, match="step_2"):
        switch(run, {"model": network(7)}, tmp_path / "old")


def test_import_joins_the_files_of_one_save(run, tmp_path):
    old = two_models()
    for step in (4, 8):
        advance(old)
        write_pair(tmp_path / "old", old, step, f"step_{step}.pth")
    write(tmp_path / "old" / "text_encoder_step_12.pth", {"step": 12, "model_state_dict": old["text"].state_dict()})
    outcome = torchkeep("import", tmp_path / "old", run, "--json").json
    assert [(file["step"], file["siblings"]) for file in outcome["imported"]] == [
        (4, ["text_encoder_step_4.pth"]),
        (8, ["text_encoder_step_8.pth"]),
    ]
    assert [file["name"] for file in outcome["skipped"]] == ["text_encoder_step_12.pth"]
    new = two_models()
    switch(run, {"model": new["model"], "text_encoder": new["text"], "optimizer": new["optimizer"]}, None)
    assert advance(new) == advance(old)


def test_import_takes_the_average_from_the_folder_beside_and_reports_one_that_is_damaged(run, tmp_path):
    saved = write_stage(tmp_path / "old")
    cut_short(tmp_path / "old" / "ema_ckpt" / "save_step_8.pth")
    outcome = torchkeep("import", tmp_path / "old", run, "--json")
    assert outcome.status == 1
    assert [file["name"] for file in outcome.json["skipped"]] == ["../ema_ckpt/save_step_8.pth"]
    assert_same(dict(tk.read(run)["ema"]), dict(saved[10][2].state_dict()))


def test_a_series_follows_the_step_of_a_file_that_is_named_with_it(run, tmp_path):
    saved, state, ema = write_stage(tmp_path), staged()[0], network()
    initial = dict.fromkeys(state, tmp_path / "ckpt" / "save_step_8.pth") | {"ema": tmp_path / "ema_ckpt"}
    resumed, _ = switch(run, state | {"ema": ema}, initial)
    assert_same((resumed.step, contents(ema)), (8, contents(saved[8][2])))


def test_an_average_that_was_saved_as_a_list_fills_a_module(run, tmp_path):
    state, ema = staged()
    advance(state)
    ema.update(state["model"])
    new = {"model": network(), "ema": network()}
    new["ema"].body.bias.requires_grad_(False)
    switch(run, new, write(tmp_path / "a.pt", dicts(state, model="model") | {"ema": vars(ema)}))
    assert_same(contents(new), contents({"model": state["model"], "ema": ema.as_model(state["model"])}))


def test_a_link_to_nowhere_and_an_empty_file_are_passed_over(run, tmp_path):
    write(tmp_path / "old" / "step_4.pt", network().state_dict())
    (tmp_path / "old" / "step_8.pt").touch()
    (tmp_path / "old" / "latest.pt").symlink_to(tmp_path / "moved" / "step_8.pt")
    resumed, said = switch(run, {"model": network()}, tmp_path / "old")
    assert resumed.step == 4 and "latest.pt" in said and "step_8.pt is empty" in said


def test_files_go_to_the_modules_that_they_are_named_for_and_two_averages_are_not_guessed_between(run, tmp_path):
    old, new = ({"netG": network(), "netD": network()} for _ in range(2))
    for side in "GD":
        write(tmp_path / "old" / f"latest_net_{side}.pth", old[f"net{side}"].state_dict())
    switch(run, new, tmp_path / "old")
    assert_same(contents(new), contents(old))
    for name in ("model000100.pt", "ema_0.999_000100.pt", "ema_0.9999_000100.pt"):
        write(tmp_path / "diffusion" / name, network().state_dict())
    with pytest.raises(tk.MismatchError, match="fit ema equally well"):
        switch(run, {"model": network(), "ema": network()}, tmp_path / "diffusion")


def adversaries():
    maker, judge = nn.Linear(2, 3), nn.Linear(3, 1)
    optimizers = {"opt_maker": torch.optim.Adam(maker.parameters()), "opt_judge": torch.optim.Adam(judge.parameters())}
    return {"maker": maker, "judge": judge, **optimizers}


def write_weights_apart(folder, suffix):
    """One file of a save has the first model alone. The other has both optimizers, and the position."""
    state = adversaries()
    for step in range(1, 7):
        state["judge"](state["maker"](torch.ones(2))).backward()
        state["opt_maker"].step()
        state["opt_judge"].step()
        if step % 3 == 0:
            write(folder / f"m_{step:06}{suffix}", dicts(state, maker="maker"))
            rest = dicts(state, judge="judge", opt_maker="opt_maker", opt_judge="opt_judge")
            write(folder / f"rest_{step:06}{suffix}", rest | {"steps": step, "epoch": 1})
    return state


@pytest.mark.parametrize("suffix", ["", ".pt"])
@pytest.mark.parametrize("given", ["", "m_000006", "rest_000006"])
def test_the_folder_and_each_file_of_a_save_give_the_same_with_or_without_a_suffix(run, tmp_path, suffix, given):
    old, new = write_weights_apart(tmp_path / "old", suffix), adversaries()
    resumed, _ = switch(run, new, tmp_path / "old" / (given and given + suffix))
    assert (resumed.step, resumed.epoch) == (6, 2)
    assert_same(contents(new), contents(old))


def test_files_without_a_suffix_are_noticed_at_a_fresh_start_only_if_they_are_checkpoints(run):
    run.mkdir()
    (run / "log_000001").write_text("loss 0.5")
    with tk.Checkpointer(run, adversaries()) as ckpt:
        assert ckpt.resume().step == 0
    write_weights_apart(run, "")
    with tk.Checkpointer(run, adversaries()) as ckpt, pytest.warns(tk.TorchkeepWarning, match="rest_000006"):
        ckpt.resume()


@pytest.mark.parametrize(("step", "completed"), [(7, 1), (9, 2), (10, 2)])
def test_the_loaders_length_shows_that_an_epoch_was_unfinished(run, tmp_path, step, completed):
    state = {"model": nn.Linear(2, 1)}
    write(tmp_path / "old.pt", dicts(state, model="model") | {"step": step, "epoch": 1})
    resumed, _ = switch(run, state | {"data": tk.resumable(torch.utils.data.DataLoader(range(5)))}, tmp_path / "old.pt")
    assert (resumed.step, resumed.epoch) == (step, completed)
