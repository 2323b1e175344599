"""What torchkeep cannot save of an engine is refused by name, before any training is lost to it."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchkeep as tk
from tests.deepspeed_runs.engines import Setup, adam_for, new_net, state_of, train
from tests.deepspeed_runs.starting import needs_deepspeed, with_deepspeed

pytestmark = [needs_deepspeed, pytest.mark.slow]


def pipeline_engine():
    from deepspeed.pipe import PipelineModule

    model = PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2, partition_method="uniform")
    return Setup(0, "fp32").engine(model, torch.optim.AdamW(model.parameters()))


def expert_engine():
    from deepspeed.moe.layer import MoE

    model = MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)
    return Setup(0, "fp32").engine(model, torch.optim.AdamW(model.parameters()))


class TwoWays:
    """Tells DeepSpeed, as Megatron does, that the two ranks each hold a half of every layer."""

    def __init__(self):
        self.alone, _ = dist.new_subgroups(1)

    def __getattr__(self, name):
        answers = {"data_parallel": (self.alone, 0, 1), "model_parallel": (dist.group.WORLD, dist.get_rank(), 2)}
        for kind, values in answers.items():
            for what, value in zip(("group", "rank", "world_size"), values, strict=True):
                if name == f"get_{kind}_{what}":
                    return lambda value=value: value
        raise AttributeError(name)


def tensor_parallel_engine():
    import deepspeed

    model = new_net(0)
    return deepspeed.initialize(model=model, optimizer=adam_for(model), mpu=TwoWays(), config=Setup(1).config())[0]


def nvme_engine():
    """NVMe offload needs a compiled library, so the setting is changed only once the engine is built."""
    engine = Setup(3, zero={"offload_optimizer": {"device": "cpu"}}).engine(new_net(0))
    vars(engine.zero_offload_optimizer())["device"] = "nvme"
    return engine


@pytest.mark.parametrize(
    ("build", "feature"),
    [
        (pipeline_engine, "pipeline parallelism"),
        (expert_engine, "expert parallelism"),
        (tensor_parallel_engine, "tensor parallelism"),
        (nvme_engine, "NVMe offload"),
    ],
)
def test_an_engine_that_is_not_supported_is_refused_at_the_start(tmp_path, build, feature):
    with_deepspeed(2, refused, tmp_path, build, feature)
    assert list(tmp_path.iterdir()) == []


def refused(folder, build, feature):
    engine = build()
    for call in (
        lambda: tk.Checkpointer(folder / "run", state_of(engine)),
        lambda: tk.Checkpointer(folder / "run", {"model": engine.module}),
        lambda: tk.save(folder / "one", engine),
        lambda: tk.load_weights(engine, folder / "absent.pt"),
    ):
        with pytest.raises(tk.UnsupportedError, match=f"uses {feature}, which torchkeep does not support"):
            call()


def test_quantised_moments_of_flat_masters_are_refused_at_the_start(tmp_path):
    with_deepspeed(1, quantised_moments, tmp_path)


def quantised_moments(folder):
    from bitsandbytes import optim

    for kind in (optim.AdamW8bit, partial(optim.Lion, optim_bits=8)):
        model = new_net(0)
        engine = Setup(2).engine(model, kind(model.parameters()))
        with pytest.raises(tk.UnsupportedError, match="keeps quantised moments, which cannot be divided"):
            tk.Checkpointer(folder / "run", state_of(engine))
    tk.save(folder / "weights", engine)


def test_nothing_empty_or_partial_is_written_or_loaded(tmp_path):
    with_deepspeed(2, misuses, tmp_path)


def doubling(module, state, prefix, *_):
    state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2


def misuses(folder):
    engine = train(Setup(3).engine(new_net(0)), 1)
    own = folder / str(dist.get_rank())
    with pytest.raises(tk.UnsupportedError, match=r"model\.embedding\.weight: DeepSpeed ZeRO-3 keeps its values"):
        tk.save(own, engine.module.state_dict())
    with (
        tk.Checkpointer(own, state_of(engine), collective=False) as ckpt,
        pytest.raises(tk.UsageError, match="sharded"),
    ):
        ckpt.save(1)
    alone, _ = dist.new_subgroups(1)
    with tk.Checkpointer(own, state_of(engine), group=alone) as ckpt, pytest.raises(tk.UsageError, match="sharded"):
        ckpt.save(1)
    with tk.Checkpointer(folder / "run", {"part": engine.module.mix, "optimizer": engine.optimizer}) as ckpt:
        with pytest.raises(tk.UnsupportedError, match=r"optimizer trains embedding\.weight, which no entry"):
            ckpt.save(1)
        assert not tk.checkpoints(folder / "run")

    engine = Setup(2).engine(new_net(0))
    copied = copy.deepcopy(engine.module.norm)
    assert tk.load_weights(copied, new_net(1).norm.state_dict()).loaded, "a copy has nothing to do with the engine"
    with engine.module.norm.register_load_state_dict_pre_hook(doubling):
        with pytest.raises(tk.UnsupportedError, match=r"load code changes norm\.weight"):
            tk.load_weights(engine, new_net(1).state_dict())
        assert engine.module.norm.weight[0] == 1
    hook = engine.module.norm.register_state_dict_post_hook(doubling)
    with pytest.raises(tk.UnsupportedError, match=r"state_dict changes or leaves out norm\.weight"):
        tk.save(folder / "doubled", state_of(engine))
    hook.remove()

    engine.module.float()
    with pytest.raises(tk.UnsupportedError, match=r"moved or replaced since deepspeed\.initialize"):
        tk.save(folder / "moved", state_of(engine))
    engine.destroy()
    tk.save(own / "after", engine.module)
