"""An engine's state goes into other ranks, another stage, FSDP2 and one plain process, and back."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchkeep as tk
from tests.deepspeed_runs.engines import (
    DTYPES,
    Setup,
    adam_for,
    new_loader,
    new_net,
    schedule_for,
    seen_by_deepspeed,
    seen_in_checkpoint,
    seen_in_optimizer,
    state_of,
    train,
    weights_in_use,
)
from tests.deepspeed_runs.starting import needs_deepspeed, with_deepspeed
from tests.sameness import assert_same, by_key

pytestmark = [needs_deepspeed, pytest.mark.slow]

STAGES = [0, 1, 2, 3]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a run for each stage on two ranks, and what DeepSpeed said of each."""
    folder = tmp_path_factory.mktemp("stages")
    return folder, with_deepspeed(2, save_each_stage, folder)[0]


def save_each_stage(folder):
    seen = {}
    for stage in STAGES:
        engine = train(Setup(stage, accumulation=2).engine(new_net(0)), 6)
        with tk.Checkpointer(folder / str(stage), state_of(engine)) as ckpt:
            ckpt.save(3)
        seen[stage] = seen_by_deepspeed(engine), weights_in_use(engine), engine.get_lr()
    return seen


def start_from(source, run, state, expected=("The number of ranks", "were cast")):
    """Resume, and allow only these warnings. The frozen weights are cast whenever the precision changes."""
    with tk.Checkpointer(run, state) as ckpt, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed = ckpt.resume(initial=source)
    messages = [str(each.message) for each in caught if issubclass(each.category, tk.TorchkeepWarning)]
    assert [message for message in messages if not any(text in message for text in expected)] == []
    return resumed


def test_two_ranks_go_into_three_of_another_stage(saved, tmp_path):
    folder, expected = saved
    for seen in with_deepspeed(3, into_other_stages, folder, tmp_path):
        assert_same(seen, expected)


def into_other_stages(folder, runs):
    seen = {}
    for stage, other in zip(STAGES, [2, 3, 0, 1], strict=True):
        engine = Setup(other, accumulation=4).engine(new_net(1))
        assert start_from(folder / str(stage), runs / str(stage), state_of(engine), ["The number of ranks"]).step == 3
        seen[stage] = copy.deepcopy((seen_by_deepspeed(engine), weights_in_use(engine), engine.get_lr()))
        assert engine.global_steps == 3
        assert train(engine, 3).global_steps == 3, "the next step is to come after four batches"
        assert train(engine, 1).global_steps == 4
    return seen


def plain_step(model, optimizer):
    model(next(iter(new_loader()))[0]).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("stage", STAGES)
def test_one_plain_process_goes_on_from_an_engine(saved, run, stage):
    folder, expected = saved
    model = new_net(1)
    optimizer = adam_for(model)
    start_from(folder / str(stage), run, {"model": model, "optimizer": optimizer, "scheduler": schedule_for(optimizer)})
    assert_same(seen_in_optimizer(dict(model.named_parameters()), optimizer), expected[stage][0])
    assert [group["lr"] for group in optimizer.param_groups] == expected[stage][2]
    plain_step(model, optimizer)
    steps = 5 if stage == 0 else 4  # at stage 0, DeepSpeed takes a step of its own at the start
    assert {state["step"].item() for state in optimizer.state.values()} == {steps}


def test_an_engine_goes_on_from_one_plain_process(tmp_path):
    model = new_net(0)
    optimizer = adam_for(model)
    state = {"model": model, "optimizer": optimizer, "scheduler": schedule_for(optimizer)}
    for _ in range(3):
        plain_step(model, optimizer)
    with tk.Checkpointer(tmp_path / "plain", state) as ckpt:
        ckpt.save(3)
    torch.save({name: entry.state_dict() for name, entry in state.items()}, tmp_path / "plain.pt")
    expected = copy.deepcopy(seen_in_optimizer(dict(model.named_parameters()), optimizer))
    for seen in with_deepspeed(2, from_plain, tmp_path):
        assert_same(seen, [expected] * len(STAGES))


def from_plain(folder):
    seen = []
    for stage in STAGES:
        engine = Setup(stage).engine(new_net(1))
        start_from(folder / "plain", folder / str(stage), state_of(engine))
        seen.append(copy.deepcopy(seen_by_deepspeed(engine)))
        train(engine, 1)
        assert {state["step"].item() for state in engine.basic_optimizer.state.values()} == {4}
    return seen


def test_an_engine_goes_into_fsdp2_and_back(tmp_path):
    with_deepspeed(2, through_fsdp, tmp_path)


def without_scalar(seed):
    """FSDP2 cannot shard a parameter of no dimensions."""
    model = new_net(seed)
    model.scale = nn.Parameter(model.scale.detach().view(1))
    return model


def through_fsdp(folder):
    from torch.distributed.fsdp import fully_shard

    engine = train(Setup(3, "fp32").engine(without_scalar(0)), 3)
    with tk.Checkpointer(folder / "engine", state_of(engine)) as ckpt:
        ckpt.save(3)
    model = fully_shard(without_scalar(1))
    optimizer = adam_for(model)
    state = {"model": model, "optimizer": optimizer, "scheduler": schedule_for(optimizer)}
    with tk.Checkpointer(folder / "fsdp", state) as ckpt:
        ckpt.resume(initial=folder / "engine")
        assert_same(seen_in_optimizer(dict(model.named_parameters()), optimizer), seen_by_deepspeed(engine))
        plain_step(model, optimizer)
        ckpt.save(4)
    engine = Setup(2, "fp32").engine(without_scalar(2))
    start_from(folder / "fsdp", folder / "back", state_of(engine), expected=())
    assert_same(seen_by_deepspeed(engine), seen_in_optimizer(dict(model.named_parameters()), optimizer))


def test_state_that_a_flat_master_cannot_hold_is_named(tmp_path):
    model = new_net(0)
    optimizer = adam_for(model)
    plain_step(model, optimizer)
    model(next(iter(new_loader()))[0]).backward()
    model.norm.bias.grad = None
    optimizer.step()
    tk.save(tmp_path / "idle", {"model": model, "optimizer": optimizer})
    optimizer = adam_for(model, torch.optim.Adafactor)
    plain_step(model, optimizer)
    tk.save(tmp_path / "factored", {"model": model, "optimizer": optimizer})
    with_deepspeed(2, with_other_state, tmp_path)


def with_other_state(folder):
    engine = Setup(2, "fp32").engine(new_net(1))
    with tk.Checkpointer(folder / "a", {"model": engine, "optimizer": engine.optimizer}) as ckpt:
        with pytest.warns(tk.InexactWarning, match=r"model\.norm\.bias had taken another number of steps"):
            ckpt.resume(initial=folder / "idle")
        assert {state["step"].item() for state in engine.optimizer.state.values()} == {2}

    model = new_net(1)
    engine = Setup(2, "fp32").engine(model, adam_for(model, torch.optim.Adafactor))
    with tk.Checkpointer(folder / "b", {"model": engine, "optimizer": engine.optimizer}) as ckpt:
        before = weights_in_use(engine)
        with pytest.raises(tk.MismatchError, match="its row_var is not one number for each weight"):
            ckpt.resume(initial=folder / "factored")
        assert_same(weights_in_use(engine), before)


def test_load_weights_fills_the_masters(tmp_path):
    torch.save(new_net(5).state_dict(), tmp_path / "weights.pt")
    with_deepspeed(2, loading_weights, tmp_path / "weights.pt")


def loading_weights(path):
    import deepspeed

    wanted = dict(new_net(5).requires_grad_(False).named_parameters())
    for setup in [*map(Setup, STAGES), Setup(2, "fp32"), Setup(3, "fp32")]:
        engine = train(setup.engine(new_net(0)), 1)
        for model, source in [(engine, path), (engine.module, new_net(5).state_dict())]:
            assert tk.load_weights(model, source).loaded == list(new_net(5).state_dict())
            in_use = {f"module.{name}": value.to(DTYPES[setup.precision]) for name, value in wanted.items()}
            assert_same(weights_in_use(engine), {name: value.data for name, value in in_use.items()})
            for name, seen in seen_by_deepspeed(engine).items():
                assert_same(seen["weight"], wanted[name].data)
            train(engine, 1)
            assert torch.allclose(
                weights_in_use(engine)["module.mix.1.weight"].float(), wanted["mix.1.weight"], atol=0.05
            )

        before = copy.deepcopy(seen_by_deepspeed(engine))
        tk.load_weights(engine.module.mix, path, rename={"mix": ""}, strict=False)
        after = seen_by_deepspeed(engine)
        assert_same(after["mix.1.bias"]["weight"], wanted["mix.1.bias"].data)
        assert_same(after["norm.bias"], before["norm.bias"])

    with deepspeed.zero.Init(config_dict_or_path=Setup(3).config()):
        model = new_net(0)
    tk.load_weights(model, path)
    assert_same(weights_in_use(model), {name: value.data.bfloat16() for name, value in wanted.items()})


def test_save_writes_whole_weights_and_convert_exports_them(tmp_path):
    from safetensors.torch import load_file

    masters, in_use = with_deepspeed(2, saving_weights, tmp_path)[0]
    with pytest.warns(tk.TorchkeepWarning, match="different values for seen"):  # each rank counts its own tokens
        tk.convert(tmp_path / "stage3", tmp_path / "exported.safetensors")
    assert_same(
        load_file(tmp_path / "exported.safetensors")["convolution.weight"], masters["convolution.weight"]["weight"]
    )
    assert_same(by_key(seen_in_checkpoint(tmp_path / "both")), by_key(masters))
    assert_same(tk.read(tmp_path / "module")["mix.1.weight"], in_use["module.mix.1.weight"])


def saving_weights(folder):
    engine = train(Setup(3).engine(new_net(0)), 2)
    tk.save(folder / "stage3", engine)
    tk.save(folder / "both", state_of(engine))
    masters = seen_by_deepspeed(engine)
    engine = train(Setup(2).engine(new_net(0)), 2)
    if dist.get_rank() == 0:  # before stage 3, each rank has the whole of the model itself
        tk.save(folder / "module", engine)
    return masters, weights_in_use(engine)
