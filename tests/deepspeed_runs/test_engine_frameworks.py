"""An engine that Accelerate or Lightning has built, and one with a real adapter of PEFT's."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import torchkeep as tk
from tests.deepspeed_runs.engines import (
    Setup,
    adam_for,
    new_loader,
    new_net,
    schedule_for,
    seen_by_deepspeed,
    state_of,
    train,
    weights_in_use,
)
from tests.deepspeed_runs.starting import needs_deepspeed, with_deepspeed
from tests.sameness import assert_same

pytestmark = [needs_deepspeed, pytest.mark.slow]


def test_a_run_through_accelerate_resumes_exactly(tmp_path):
    with_deepspeed(2, with_accelerate, tmp_path)


def with_accelerate(folder):
    for setup in (Setup(0, "fp32", 2), Setup(2, "fp16", 2), Setup(3, "bf16", 2)):
        _, unbroken = accelerated_job(folder / f"unbroken-{setup}", setup, seed=0)
        accelerated_job(folder / str(setup), setup, seed=0, stop=4)
        step, resumed = accelerated_job(folder / str(setup), setup, seed=1)
        # Where DeepSpeed wraps the optimizer, the save that is due at 3 waits for the next step.
        assert step == (3 if setup.stage == 0 else 4)
        assert_same(resumed, unbroken)


def accelerated_job(run, setup, seed, stop=7):
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState, GradientState

    for state in (AcceleratorState, GradientState):
        state._reset_state()  # noqa: SLF001
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=setup.config(), zero3_init_flag=False))
    model = new_net(seed)
    optimizer = adam_for(model)
    loader = DataLoader(new_loader().dataset, batch_size=4)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, schedule_for(optimizer), loader)
    loader, losses = tk.resumable(loader), []
    torch.manual_seed(dist.get_rank())
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "accelerator": accelerator}
    with tk.Checkpointer(run, {**state, "data": loader, "losses": tk.per_rank(losses)}, every=3) as ckpt:
        first = step = ckpt.resume().step
        while step < stop:
            for (tokens,) in loader:
                with accelerator.accumulate(model):
                    loss = model(tokens)
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                losses.append(loss.item())
                step += 1
                ckpt.maybe_save(step)
                if step == stop:
                    break
    return first, [losses, weights_in_use(model), model.global_steps, scheduler.get_last_lr()]


def test_a_lora_adapter_of_a_partitioned_transformer_resumes_exactly(tmp_path):
    with_deepspeed(2, with_lora, tmp_path)
    assert all("lora_" in name for name in tk.read(tmp_path / "run")["model"])


def with_lora(folder):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    def start(seed):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
        base = LlamaForCausalLM(LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes))
        torch.manual_seed(seed)
        model = get_peft_model(base, LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]))
        engine = Setup(3).engine(model, torch.optim.AdamW(model.parameters(), lr=0.05))
        return engine, tk.Checkpointer(folder / "run", {**state_of(engine), "model": tk.subset(engine)})

    def two_steps(engine):
        for _, (tokens,) in zip(range(2), new_loader(), strict=False):
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()
        return weights_in_use(engine)

    engine, ckpt = start(0)
    with ckpt:
        two_steps(engine)
        ckpt.save(2)
    unbroken = two_steps(engine)
    engine, ckpt = start(1)
    with ckpt:
        ckpt.resume()
    assert_same(two_steps(engine), unbroken)


def test_an_engine_goes_on_from_a_folder_of_deepspeeds_own(tmp_path):
    expected, _ = with_deepspeed(2, saving_as_deepspeed_does, tmp_path)
    for seen in with_deepspeed(3, from_deepspeeds_folder, tmp_path):
        assert_same(seen, expected)


def saving_as_deepspeed_does(folder):
    engine = train(Setup(2).engine(new_net(0)), 3)
    engine.save_checkpoint(folder / "saves")
    return seen_by_deepspeed(engine), engine.get_lr(), engine.lr_scheduler.last_epoch


def from_deepspeeds_folder(folder):
    engine = Setup(3).engine(new_net(1))
    with tk.Checkpointer(folder / "run", state_of(engine)) as ckpt, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Continuing from .* another tool's checkpoint")
        assert ckpt.resume(initial=folder / "saves").step == 3
    return seen_by_deepspeed(engine), engine.get_lr(), engine.lr_scheduler.last_epoch
