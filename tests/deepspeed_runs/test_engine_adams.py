"""DeepSpeed's own Adams, which a config's "optimizer" section builds. They are compiled when they are first used."""

import os

import pytest
import torch
import torch.distributed as dist

import torchkeep as tk
from tests.deepspeed_runs.engines import (
    Setup,
    adam_for,
    new_net,
    seen_in_checkpoint,
    seen_in_optimizer,
    state_of,
    train,
)
from tests.deepspeed_runs.starting import FOLDER, needs_deepspeed, with_deepspeed
from tests.deepspeed_runs.test_engine_layouts import plain_step
from tests.deepspeed_runs.test_engine_resumes import OFFLOAD, stopped_and_unbroken
from tests.sameness import assert_same, by_key

pytestmark = [
    needs_deepspeed,
    pytest.mark.slow,
    pytest.mark.skipif(
        "COMPILE_DEEPSPEED" not in os.environ, reason="it compiles C++ for minutes; set COMPILE_DEEPSPEED=1 to run it"
    ),
]


def with_own_adam(setup, seed):
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    os.environ["PATH"] += f"{os.pathsep}{FOLDER / 'bin'}"  # for ninja
    model = new_net(seed)
    engine = setup.engine(model, adam_for(model, DeepSpeedCPUAdam if setup.zero else FusedAdam))
    return engine, engine


@pytest.mark.parametrize(
    "setup", [Setup(0), Setup(0, "fp16"), Setup(2), Setup(2, "fp32", zero=OFFLOAD), Setup(3, zero=OFFLOAD)], ids=str
)
def test_a_resume_is_exact(tmp_path, setup):
    with_deepspeed(2, stopped_and_unbroken, tmp_path, setup, build=with_own_adam, batches=30, limit=580)


def test_cpu_adam_gets_its_bias_correction_back_to_the_last_bit(run):
    with_deepspeed(1, after_many_steps, run, limit=580)


def after_many_steps(run):
    def steps(engine, count):
        for _ in range(count):
            for master in engine.optimizer.single_partition_of_fp32_groups:
                master.grad = master.detach().cos()
            engine.basic_optimizer.step()
        engine.optimizer.update_lp_params()
        return engine.optimizer.single_partition_of_fp32_groups

    first, second = (with_own_adam(Setup(2, "fp32", zero=OFFLOAD), seed)[0] for seed in (0, 1))
    steps(first, 300)
    tk.save(run / "saved", state_of(first))
    with tk.Checkpointer(run / "resumed", state_of(second)) as ckpt:
        ckpt.resume(initial=run / "saved")
    assert_same(steps(second, 20), steps(first, 20))


def test_they_and_torchs_adamw_take_each_others_state(tmp_path):
    with_deepspeed(2, from_one_to_the_next, tmp_path, limit=580)


def from_one_to_the_next(folder):
    def take(source, run, state, step):
        with tk.Checkpointer(folder / run, state) as ckpt:
            with pytest.warns(tk.InexactWarning, match="which has the same settings"):
                ckpt.resume(initial=folder / source)
            ckpt.save(step)
        assert_same(by_key(seen_in_checkpoint(folder / run)), by_key(seen_in_checkpoint(folder / source)))

    def without_scheduler(engine):
        return {name: entry for name, entry in state_of(engine).items() if name != "scheduler"}

    fused, _ = with_own_adam(Setup(2, "fp32"), 0)
    tk.save(folder / "fused", without_scheduler(train(fused, 3)))
    offloaded, _ = with_own_adam(Setup(3, "fp32", zero=OFFLOAD), 1)
    take("fused", "offloaded", without_scheduler(offloaded), 3)
    model = new_net(2)
    optimizer = adam_for(model)
    take("offloaded", "plain", {"model": model, "optimizer": optimizer}, 3)
    assert_same(
        by_key(seen_in_optimizer(dict(model.named_parameters()), optimizer)),
        by_key(seen_in_checkpoint(folder / "fused")),
    )
    plain_step(model, optimizer)
    fused, _ = with_own_adam(Setup(0, "fp32"), 3)
    take("plain", "again", without_scheduler(fused), 3)
    assert {state["step"] for state in train(fused, 1).optimizer.state.values()} == {3, 4}, "only one of a group counts"
    tk.save(folder / f"uneven{dist.get_rank()}", without_scheduler(fused))
    take(f"uneven{dist.get_rank()}", "even", {"model": model, "optimizer": optimizer}, 4)
    assert {state["step"].item() for state in optimizer.state.values()} == {4}

    state = {"model": model, "optimizer": adam_for(model, torch.optim.Adam)}
    with (
        tk.Checkpointer(folder / "coupled", state) as ckpt,
        pytest.raises(tk.MismatchError, match="FusedAdam, now Adam"),
    ):
        ckpt.resume(initial=folder / "fused")
