"""Reading what DeepSpeed's own `save_checkpoint` writes, in a process that does not have DeepSpeed."""

import os
import shutil
import sys

import pytest
import torch
from filelock import FileLock

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.deepspeed_runs import own_checkpoints
from tests.deepspeed_runs.own_checkpoints import CASES, STEPS, Network, adam_for, schedule_for
from tests.deepspeed_runs.starting import needs_deepspeed, with_deepspeed
from tests.foreign.damage import refusals
from tests.ranks import on_ranks
from tests.sameness import assert_same, by_key

pytestmark = [needs_deepspeed, pytest.mark.slow]
SPECIAL = ("0-lookalikes", "3-without-frozen", "3-unoptimized")
WHOLE = [case for case in CASES if case not in SPECIAL]
TAG = f"global_step{STEPS}"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers share what the first of them writes.
        root = root.parent
    root /= "written-by-deepspeed"
    root.mkdir(exist_ok=True)
    with FileLock(root / "lock"):
        if not (root / "done").exists():
            with_deepspeed(2, own_checkpoints.write_all, root, limit=400)
            (root / "done").touch()
    return root


def held(saved, case):
    return torch.load(saved / f"{case.replace('round-robin', 'fp32')}.held")


def assert_weights(actual, expected):
    assert_same(by_key(actual), by_key(expected))


def moments_of(state):
    return {name: {key: state[name][key] for key in ("exp_avg", "exp_avg_sq")} for name in sorted(state)}


def resumed(run, state, source):
    with tk.Checkpointer(run, state) as checkpointer, pytest.warns(tk.InexactWarning) as said:
        step = checkpointer.resume(initial=source).step
    assert not any("the optimizer's own count" in str(warning.message) for warning in said)
    return step


def assert_continues(model, optimizer, expected):
    weights = {name: value.to(model.state_dict()[name].dtype) for name, value in expected["weights"].items()}
    assert_weights(model.state_dict(), weights)
    state = {name: optimizer.state[value] for name, value in model.named_parameters() if value.requires_grad}
    assert_same(moments_of(state), moments_of(expected["state"]))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
    [step] = {int(values["step"]) for values in state.values()}
    assert step in (STEPS, STEPS + 1), "without ZeRO, DeepSpeed takes a step of its own at the start"
    optimizer.step()
    assert {int(values["step"]) for values in state.values()} == {step + 1}


def copy_of(saved, case, tmp_path):
    return shutil.copytree(saved / case, tmp_path / case)


@pytest.mark.parametrize("case", WHOLE)
def test_the_masters_and_the_optimizers_state_are_read_by_name(saved, case):
    read, expected = tk.read(saved / case), held(saved, case)
    assert "deepspeed" not in sys.modules
    if case == "0-fp32":  # It has no masters, so nothing is cast.
        expected["weights"]["shift"] = expected["weights"]["shift"].bfloat16()
    assert_weights(read["module"], expected["weights"])
    assert read["module"]["head.weight"] is read["module"]["embedding.weight"]
    assert (read["global_steps"], read["note"], read["lr_scheduler"]["last_epoch"]) == (STEPS, "mine", STEPS)
    if case != "0-fp32":  # That is torch's own state_dict, by position.
        assert_same(moments_of(read["optimizer"]["state"]), moments_of(expected["state"]))
        assert [sorted(group["params"]) for group in read["optimizer"]["param_groups"]] == [
            sorted(group) for group in expected["groups"]
        ]
    assert torchkeep("verify", saved / case).status == 0


@pytest.mark.parametrize("case", [case for case in WHOLE if case[0] != "0" and case != "1-fp32-gradients"])
def test_convert_gives_what_zero_to_fp32_gives(saved, case, tmp_path):
    ours = torch.load(tk.convert(saved / case, tmp_path / "model.pt"))
    theirs = torch.load(saved / f"{case}.zero_to_fp32/pytorch_model.bin")
    assert_weights({name: ours[name] for name in theirs}, theirs)
    # zero_to_fp32 drops a module's second name, and at stage 1 the frozen weights.
    dropped = {"again.weight", "again.bias"} | ({"frozen.weight", "frozen.bias"} if case[0] == "1" else set())
    assert ours.keys() - theirs.keys() == dropped


@pytest.mark.parametrize("case", [case for case in WHOLE if case != "1-elastic"])
def test_a_plain_run_continues_from_it(saved, case, run):
    model = Network()
    optimizer = adam_for(model)
    scheduler = schedule_for(optimizer)
    assert resumed(run, {"model": model, "optimizer": optimizer, "scheduler": scheduler}, saved / case) == STEPS
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.0]
    assert optimizer.param_groups[1]["lr"] == scheduler.get_last_lr()[1] == pytest.approx(1e-4 * 0.9**STEPS)
    assert_continues(model, optimizer, held(saved, case))


@pytest.mark.parametrize("stage", [1, 2])
def test_a_live_engine_takes_the_step_that_deepspeeds_own_run_took_next(saved, stage):
    assert_weights(held(saved, f"continued-{stage}")["weights"], tk.read(saved / "later")["module"])


def test_a_resume_follows_latest_and_falls_back_if_that_tag_is_damaged(saved, tmp_path):
    folder = copy_of(saved, "2-fp16", tmp_path)
    later = shutil.copytree(saved / "later", folder / f"global_step{STEPS + 1}")
    assert resumed(tmp_path / "first", {"model": Network()}, folder) == STEPS
    (folder / "latest").write_text(later.name)
    assert resumed(tmp_path / "second", {"model": Network()}, folder) == STEPS + 1
    (later / "zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
    with pytest.warns(tk.TorchkeepWarning, match="is missing.*instead"):
        assert resumed(tmp_path / "third", {"model": Network()}, folder) == STEPS


def test_a_plain_optimizer_may_hold_the_frozen_parameters_that_deepspeed_left_out(saved, run):
    model = Network()
    optimizer = adam_for(model)
    optimizer.param_groups[0]["params"] += model.frozen.parameters()
    resumed(run, {"model": model, "optimizer": optimizer}, saved / "3-bf16")
    assert_continues(model, optimizer, held(saved, "3-bf16"))


def load_into_shards(sources):
    from torch.distributed.fsdp import fully_shard

    results = []
    for source in sources:
        model = Network()
        fully_shard(model, ignored_params={model.gain})
        tk.load_weights(model, source)
        weights = {name: getattr(value, "full_tensor", value.clone)() for name, value in model.state_dict().items()}
        results.append(weights | {"shift": weights["shift"].float()})
    return results


def test_three_ranks_each_load_their_own_rows(saved):
    cases = ["2-aligned", "3-sub-groups"]
    results = on_ranks(3, load_into_shards, [saved / case / TAG for case in cases])
    for case, weights in zip(cases, results[-1], strict=True):
        assert_weights(weights, held(saved, case)["weights"])


def test_inspect_shows_whole_shapes_and_no_flat_partition(saved):
    shown = torchkeep("inspect", saved / "3-fp16", "--json").out
    assert "exp_avg" in shown and "cur_scale" in shown and "fragments" not in shown and "flat_groups" not in shown


def test_a_packed_folder_is_read(saved, tmp_path):
    packed = shutil.make_archive(tmp_path / "step", "gztar", saved, "3-bf16")
    assert_weights(tk.read(packed)["module"], held(saved, "3-bf16")["weights"])


def test_weights_that_were_excluded_are_missing_and_not_empty(saved):
    expected = {
        name: value for name, value in held(saved, "3-without-frozen")["weights"].items() if "frozen" not in name
    }
    assert_weights(tk.read(saved / "3-without-frozen")["module"], expected)
    with pytest.raises(tk.MismatchError, match=r"missing +frozen"):
        tk.load_weights(Network(), saved / "3-without-frozen")


def test_a_parameter_that_no_rank_saved_is_named(saved):
    with pytest.warns(tk.TorchkeepWarning, match="only placeholders for gain"):
        assert "gain" not in tk.read(saved / "3-unoptimized")["module"]


def test_masters_that_could_belong_to_two_weights_are_not_guessed(saved):
    with pytest.warns(tk.TorchkeepWarning, match="some weights look alike"):
        read = tk.read(saved / "0-lookalikes")
    assert read["module"]["inner.weight"].dtype == torch.bfloat16
    assert 0 in read["optimizer"]["state"]


def test_state_that_is_not_one_value_for_each_element_is_left_out_whole(saved, tmp_path):
    folder = copy_of(saved, "2-fp32", tmp_path)
    for file in folder.glob("*/*optim_states.pt"):
        states = tk.read(file)
        states["optimizer_state_dict"]["base_optimizer_state"]["state"][1]["absmax"] = torch.ones(1)
        torch.save(states, file)
    with pytest.warns(tk.TorchkeepWarning, match="not one value for each element"):
        read = tk.read(folder)
    assert read["optimizer"] is None
    assert_weights(read["module"], held(saved, "2-fp32")["weights"])


def test_an_optimizer_without_its_settings_is_not_resumed(saved, run):
    model = Network()
    with tk.Checkpointer(run, {"model": model, "optimizer": adam_for(model)}) as checkpointer:
        with pytest.raises(tk.MismatchError, match="betas"):
            checkpointer.resume(initial=saved / "1-elastic")
        with pytest.warns(tk.InexactWarning):
            assert checkpointer.resume(initial=saved / "1-elastic", without=["optimizer"]).step == STEPS


@pytest.mark.parametrize("case", ["1-fp32", "2-bf16", "3-bf16"])
def test_any_missing_file_is_an_error(saved, case, tmp_path):
    folder = copy_of(saved, case, tmp_path)
    for file in sorted((folder / TAG).iterdir()):
        file.rename(tmp_path / "aside")
        with pytest.raises(tk.DamagedError, match=f"{file.name} is missing|no \\*model_states"):
            tk.read(folder)
        assert torchkeep("verify", folder).status == 1
        (tmp_path / "aside").rename(file)


def test_without_any_optimizer_file_only_the_earlier_stages_have_weights(saved, tmp_path):
    for case in ("2-bf16", "3-bf16"):
        for file in copy_of(saved, case, tmp_path).glob("*/*optim_states.pt"):
            file.unlink()
    with pytest.warns(tk.TorchkeepWarning, match="without the fp32 masters"):
        weight = tk.read(tmp_path / "2-bf16")["module"]["inner.weight"]
    assert_same(weight, held(saved, "2-bf16")["weights"]["inner.weight"].bfloat16())
    with pytest.raises(tk.DamagedError, match="where ZeRO-3 keeps the weights"):
        tk.read(tmp_path / "3-bf16")


def test_a_file_of_another_save_is_an_error(saved, tmp_path):
    folder = copy_of(saved, "2-fp16", tmp_path) / TAG
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(folder / name, folder / name.replace("rank_1", "rank_2"))
    with pytest.raises(tk.DamagedError, match=r"also has zero_pp_rank_2"):
        tk.read(folder)
    (folder / name.replace("rank_1", "rank_2")).unlink()
    shutil.copy(saved / "later" / name, folder)
    with pytest.raises(tk.DamagedError, match="saved at different steps"):
        tk.read(folder)


def test_a_save_that_was_cut_short_while_it_wrote_over_another_is_noticed(saved, tmp_path):
    folder = copy_of(saved, "2-fp16", tmp_path) / TAG
    shutil.copy(saved / "later" / "mp_rank_00_model_states.pt", folder)
    with pytest.warns(tk.TorchkeepWarning, match=f"count {STEPS + 1} updates, but its optimizer counts {STEPS}"):
        tk.convert(folder, tmp_path / "weights.safetensors")


def test_a_flipped_bit_in_a_master_is_noticed_before_the_model_changes(saved, tmp_path):
    folder = copy_of(saved, "3-bf16", tmp_path)
    file = folder / TAG / "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    last = held(saved, "3-bf16")["weights"]["inner.weight"][-1].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(last, last[:-1] + b"\0"))
    model = Network()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(tk.DamagedError, match="CRC"):
        tk.load_weights(model, folder)
    assert_weights(model.state_dict(), before)


@pytest.mark.parametrize(
    "file",
    [
        f"2-fp32/{TAG}/zero_pp_rank_0_mp_rank_00_optim_states.pt",
        f"3-fp32/{TAG}/zero_pp_rank_1_mp_rank_00_optim_states.pt",
        f"3-fp32/{TAG}/zero_pp_rank_0_mp_rank_00_model_states.pt",
    ],
)
def test_one_ranks_file_can_be_looked_at_and_gives_no_weights(saved, file, tmp_path, run):
    assert "ds_version" in tk.read(saved / file)
    assert torchkeep("inspect", saved / file).status == torchkeep("verify", saved / file).status == 0
    renamed = shutil.copy(saved / file, tmp_path / "model.pt")
    refused = pytest.raises(tk.UnsupportedError, match=r"one rank's .* Give the folder")
    for options in ({"to": "safetensors"}, {"to": "torchkeep"}, {"to": "pt", "part": "frozen_param_fragments"}):
        with refused:
            tk.convert(renamed, tmp_path / "out", **options)
    with refused:
        tk.average([renamed, saved / file], tmp_path / "out.pt")
    with refused:
        tk.load_weights(Network(), renamed, strict=False)
    with refused, tk.Checkpointer(run, {"model": Network()}) as checkpointer:
        checkpointer.resume(initial=renamed)


@pytest.mark.parametrize("change", [{"mp_world_size": 2}, {"num_experts": [4]}])
def test_a_part_of_a_model_parallel_model_gives_no_weights(saved, change, tmp_path):
    states = tk.read(saved / "0-fp32")
    del states["checkpoint_parallel_dimensions"]
    torch.save(states | change, tmp_path / "mp_rank_00_model_states.pt")
    for source in (tmp_path, tmp_path / "mp_rank_00_model_states.pt"):
        with pytest.raises(tk.UnsupportedError, match="tensor, pipeline or expert parallelism"):
            tk.load_weights(Network(), source)


@pytest.mark.parametrize("case", ["trainer-2", "trainer-3"])
def test_a_trainers_folder(saved, case, tmp_path):
    folder, model = saved / case / f"checkpoint-{STEPS}", own_checkpoints.language_model()
    read, expected = tk.read(folder), held(saved, case)
    assert {"model", "optimizer", "scheduler", "trainer_state"} <= read.keys()
    assert_weights(read["model"], expected["weights"])
    matrices = [
        value for name, value in model.named_parameters() if name in read["optimizer"]["param_groups"][0]["params"]
    ]
    others = [value for value in model.parameters() if all(value is not matrix for matrix in matrices)]
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others}])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for number, source in enumerate([saved / case, folder]):
        scheduler.last_epoch = 0
        assert resumed(tmp_path / str(number), state, source) == scheduler.last_epoch == STEPS
    assert_continues(model, optimizer, expected)

    exported = type(model).from_pretrained(tk.convert(folder, tmp_path / "export", to="hf"))
    assert_weights(exported.state_dict(), expected["weights"])


def test_a_trainers_adapter_keeps_pefts_names(saved):
    adapter = tk.read(saved / f"trainer-lora/checkpoint-{STEPS}")["model"]
    weights = held(saved, "trainer-lora")["weights"]
    assert_weights(adapter, {name.replace(".default", ""): weights[name] for name in weights if "lora_" in name})


def test_a_latest_without_its_folder_does_not_hide_the_weights_beside_it(saved, tmp_path):
    folder = shutil.copytree(saved / f"trainer-2/checkpoint-{STEPS}", tmp_path / "published")
    shutil.rmtree(folder / TAG)
    tk.load_weights(own_checkpoints.language_model(), folder)


def test_accelerates_folder_has_each_model(saved, run):
    read = tk.read(saved / "accelerate")
    assert_weights(read["module"], held(saved, "accelerate-first")["weights"])
    assert_weights(read["module_1"], held(saved, "accelerate-second")["weights"])
    model = Network()
    tk.load_weights(model, saved / "accelerate")
    assert_same(model.inner.weight.data, read["module"]["inner.weight"])

    model = Network()
    state = {"model": model, "optimizer": adam_for(model)}
    assert resumed(run, state, saved / "accelerate") == STEPS
    assert_continues(model, state["optimizer"], held(saved, "accelerate-first"))


def test_lightnings_folder(saved, run):
    model = torch.nn.ModuleDict({"network": Network()})
    optimizer = adam_for(model)
    scheduler = schedule_for(optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    assert resumed(run, state, saved / "lightning.ckpt") == scheduler.last_epoch == STEPS
    assert_continues(model, optimizer, held(saved, "lightning.ckpt"))


@pytest.mark.filterwarnings("ignore::torchkeep.TorchkeepWarning")
@pytest.mark.parametrize("case", ["0-fused", "2-aligned", "3-sub-groups"])
def test_corruption_raises_only_our_errors(saved, case, tmp_path):
    folder = copy_of(saved, case, tmp_path)
    for file in (folder / TAG).glob("*rank_0*"):
        # The older container has no CRC, so the changes reach the code that joins the ranks.
        sound = tk.read(file)
        torch.save(sound, file, _use_new_zipfile_serialization=False)
        data = file.read_bytes()
        assert refusals(file, folder, rounds=20) > 2
        file.write_bytes(data)
