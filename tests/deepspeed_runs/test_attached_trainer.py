"""Hugging Face's Trainer with real DeepSpeed, under `attach`."""

import os
from functools import partial

import pytest
from accelerate.state import AcceleratorState, DistributedType, PartialState

import torchkeep as tk
from tests.deepspeed_runs.starting import engine_config, needs_deepspeed, with_deepspeed
from tests.sameness import assert_same
from tests.transformers import trainings
from torchkeep.transformers import attach

pytestmark = [needs_deepspeed, pytest.mark.slow]

BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}


def build(folder, stage, lora=False, **arguments):
    # On a CPU, Accelerate takes either DeepSpeed or several processes. This gives it both, as on GPUs.
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    AcceleratorState._reset_state(reset_partial_state=True)  # noqa: SLF001
    PartialState(cpu=True).distributed_type = DistributedType.DEEPSPEED
    config = engine_config(stage) | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": "auto"}
    model = trainings.gpt()
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    shared = {"use_cpu": False, "optim": "adamw_torch", "per_device_train_batch_size": 1, "max_steps": 7}
    shared["accelerator_config"] = {"use_configured_state": True}
    return trainings.causal_lm(folder, lambda: model, deepspeed=config, **shared, **arguments)


def outcome(trainer):
    import deepspeed

    ended = trainings.outcome(trainer)
    with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
        return ended | {"weights": {name: value.detach().clone() for name, value in trainer.model.named_parameters()}}


def go_on_exactly(folder, stage, arguments):
    trainer = partial(build, stage=stage, **arguments)
    expected = outcome(trainer(folder / "stock"))
    trainings.crash(attach(trainer(folder / "run")), 5)
    assert_same(outcome(attach(trainer(folder / "run"))), expected)


@pytest.mark.parametrize(
    ("stage", "arguments"),
    [(1, {"gradient_accumulation_steps": 2}), (2, BEST), (3, {"lora": True})],
    ids=["stage 1 with accumulation", "stage 2 with the best loaded", "stage 3 with LoRA"],
)
def test_a_run_goes_on_exactly(tmp_path, stage, arguments):
    with_deepspeed(2, go_on_exactly, tmp_path, stage, arguments)


def go_on_from_the_stock_trainer(folder):
    trainer = partial(build, stage=2, **BEST)
    expected = outcome(trainer(folder / "unbroken"))
    trainings.crash(trainer(folder / "run"), 5)
    with pytest.warns(tk.InexactWarning, match="Continuing from step 4"):
        ended = outcome(attach(trainer(folder / "run")))
    assert_same(ended["weights"], expected["weights"])
    assert_same(ended["history"][-2], expected["history"][-2])


def test_a_run_of_the_stock_trainer_goes_on(tmp_path):
    with_deepspeed(2, go_on_from_the_stock_trainer, tmp_path)
