"""A rank that has the whole parameters saves and loads them without the others, and never mixes two models."""

import pytest
import torch.distributed as dist

import torchkeep as tk
from tests.deepspeed_runs.engines import Setup, new_net, seen_by_deepspeed, state_of, train, weights_in_use
from tests.deepspeed_runs.starting import needs_deepspeed, with_deepspeed
from tests.sameness import assert_same

pytestmark = [needs_deepspeed, pytest.mark.slow]


def assert_has_weights(model, state):
    for name, value in model.state_dict().items():
        assert_same(value, state[name].to(value.dtype))


def test_one_rank_saves_and_loads_below_stage_3(tmp_path):
    with_deepspeed(2, below_stage_3, tmp_path)


def below_stage_3(folder):
    other = new_net(5).state_dict()
    for setup in [Setup(0), Setup(1, "fp32"), Setup(2)]:
        engine, own = train(setup.engine(new_net(0)), 2), folder / str(setup)
        if dist.get_rank() == 0:
            tk.save(own / "bare", engine)
            assert_same(dict(tk.read(own / "bare")), dict(engine.module.state_dict()))
            with tk.Checkpointer(own / "run", {"model": engine}, collective=False) as ckpt:
                with pytest.warns(tk.InexactWarning, match="optimizer is not saved"):
                    ckpt.save(1)
                tk.load_weights(engine, other)
                assert_has_weights(engine.module, other)
                ckpt.resume()
                assert_has_weights(engine.module, tk.read(own / "bare"))
            plain = new_net(1)
            tk.load_weights(plain, {"model": engine.module})
            assert_has_weights(plain, engine.module.state_dict())
        dist.barrier()


def test_ranks_that_each_save_alone_to_one_path_leave_one_good_checkpoint(tmp_path):
    messages = with_deepspeed(2, racing, tmp_path / "final")
    [refusal] = filter(None, messages)
    assert "Call save on one rank" in refusal or "already exists" in refusal
    assert tk.read(tmp_path / "final").keys() == new_net(0).state_dict().keys()


def racing(path):
    engine = Setup(2).engine(new_net(0))
    dist.barrier()
    try:
        tk.save(path, engine)
    except tk.UsageError as error:
        return str(error)
    return None


def test_masters_that_one_rank_has_loaded_are_neither_saved_nor_trained(tmp_path):
    with_deepspeed(2, mixing, tmp_path)


def mixing(folder):
    engine, other = train(Setup(2).engine(new_net(0)), 1), new_net(5).state_dict()
    tk.save(folder / "before", state_of(engine))
    if dist.get_rank() == 0:
        ckpt = tk.Checkpointer(folder / "alone", state_of(engine), collective=False)
        with ckpt, pytest.raises(tk.UsageError, match="sharded over 2 ranks, so 1 cannot load"):
            ckpt.resume(initial=folder / "before")
        tk.load_weights(engine, other)
        with pytest.raises(tk.UsageError, match="some other ranks have not"):
            engine.basic_optimizer.step()
    with pytest.raises(tk.UsageError, match="some other ranks have not"):
        tk.save(folder / "mixed", state_of(engine))
    tk.load_weights(engine, other)
    assert_same(seen_by_deepspeed(engine)["mix.1.weight"]["weight"], other["mix.1.weight"])
    train(engine, 1)


def test_one_rank_saves_and_loads_what_the_script_has_gathered(tmp_path):
    with_deepspeed(2, gathered, tmp_path)


def gathered(folder):
    from deepspeed import zero

    other = new_net(5).state_dict()
    with zero.Init(config_dict_or_path=Setup(3).config()):
        model = new_net(0)
    with zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        if dist.get_rank() == 0:
            tk.load_weights(model, other)
    assert_same(weights_in_use(model)["mix.1.weight"], other["mix.1.weight"].bfloat16())

    engine = train(Setup(3).engine(new_net(0)), 1)
    with zero.GatheredParameters(list(engine.parameters())):
        if dist.get_rank() == 0:
            tk.save(folder / "whole", engine)
            assert_same(dict(tk.read(folder / "whole")), dict(engine.module.state_dict()))
        tk.load_weights(engine, other)
    for name, value in weights_in_use(engine.module).items():
        assert_same(value, other[name].bfloat16())
    assert_same(seen_by_deepspeed(engine)["mix.1.weight"]["weight"], other["mix.1.weight"])
    train(engine, 1)
