"""DeepSpeed's own Adams, which a config's "optimizer" section builds. They are compiled when they are first used."""

import os
from contextlib import nullcontext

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


@pytest.mark.parametrize("kind", ["DeepSpeedCPUAdam", "FusedAdam"])
@pytest.mark.parametrize("cycles_betas", [False, True])
def test_the_bias_correction_comes_back_to_the_last_bit(run, kind, cycles_betas):
    [unbroken] = with_deepspeed(1, many_steps, run, kind, cycles_betas, limit=580)
    [resumed] = with_deepspeed(1, many_steps, run, kind, cycles_betas, limit=580)
    assert_same(resumed, unbroken)


def many_steps(run, kind, cycles_betas):
    """Save at step 200 and go on to 220. The second call, in a new process, resumes."""
    import deepspeed.ops.adam
    from deepspeed.runtime.lr_schedules import OneCycle

    os.environ["PATH"] += f"{os.pathsep}{FOLDER / 'bin'}"  # for ninja
    model = new_net(0).requires_grad_()
    optimizer = adam_for(model, getattr(deepspeed.ops.adam, kind))
    scheduler = OneCycle(optimizer, 0.01, 0.1, cycle_first_step_size=500, cycle_momentum=cycles_betas)
    is_warned = cycles_betas and run.exists()
    with tk.Checkpointer(run, {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as ckpt:
        with pytest.warns(tk.InexactWarning, match="a schedule for them") if is_warned else nullcontext():
            start = ckpt.resume().step
        assert start in (0, 200)
        for step in range(start + 1, 221):
            for parameter in model.parameters():
                parameter.grad = parameter.detach().cos()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if step == 200:  # at some other steps, both ways of working out the powers happen to agree
                ckpt.save(step)
    return model.state_dict()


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
