"""Real optimizers, schedulers, averages and model families: each resumes exactly, or a save warns of what it loses."""

import importlib
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from tests.state.trials import (
    assert_exact_and_silent,
    language_model,
    language_trainer,
    small,
    tokens,
    trainer,
    trial,
    with_adapter,
)


def named(dotted_name):
    module, _, name = dotted_name.rpartition(".")
    pytest.importorskip(module.partition(".")[0])
    return getattr(importlib.import_module(module), name)


def optimized(dotted_name, **settings):
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 2, bias=False))
    optimizer = named(dotted_name)(model.parameters(), **settings)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return trainer(model, optimizer=optimizer)


def looking_ahead():
    model = small()
    return trainer(model, optimizer=named("pytorch_optimizer.Lookahead")(torch.optim.Adam(model.parameters()), k=2))


def sharpness_aware():
    model = small()
    optimizer = named("pytorch_optimizer.SAM")(model.parameters(), torch.optim.Adam)

    def step(index):
        inputs = torch.randn(6, 4)
        for half in (optimizer.first_step, optimizer.second_step):
            model(inputs).square().mean().backward()
            half(zero_grad=True)
        return model[0].weight

    return {"model": model, "optimizer": optimizer}, step


def scheduled(make, *metric):
    model = small()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = make(optimizer)
    return trainer(model, optimizer=optimizer, after=lambda _: scheduler.step(*metric), scheduler=scheduler)


def scheduled_by_name(package, name, *metric, **settings):
    make = partial(named(f"{package}.optimization.get_scheduler"), name, num_warmup_steps=2, num_training_steps=8)
    return scheduled(partial(make, **settings), *metric)


def in_sequence(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 5)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


def chained(optimizer):
    return lr_scheduler.ChainedScheduler([lr_scheduler.ConstantLR(optimizer), lr_scheduler.StepLR(optimizer, 2)])


def torch_average(**settings):
    model = small()
    average = swa_utils.AveragedModel(model, **settings)

    def update(index):
        average.update_parameters(model)
        return average.module[0].weight

    return trainer(model, after=update, average=average)


def diffusers_average(**settings):
    model = small()
    average = named("diffusers.training_utils.EMAModel")(model.parameters(), **settings)

    def update(index):
        average.step(model.parameters())
        average.store(model.parameters())
        average.copy_to(model.parameters())
        average.restore(model.parameters())
        return average.shadow_params[0]

    return trainer(model, after=update, average=average)


def ema_pytorch_average(name, **settings):
    model = small()
    average = named(f"ema_pytorch.{name}")(model, update_every=2, **settings)
    return trainer(model, after=lambda _: average.update() or average.ema_model[0].weight, average=average)


def torch_ema_average():
    model = small()
    average = named("torch_ema.ExponentialMovingAverage")(model.parameters(), 0.9)
    return trainer(model, after=lambda _: average.update() or average.shadow_params[0], average=average)


def vision_model(family, **settings):
    config = named("transformers.AutoConfig").for_model(family, **settings)
    model = named("transformers.AutoModelForImageClassification").from_config(config)
    return trainer(model, lambda: model(torch.randn(2, 3, 16, 16), labels=torch.arange(2)).loss)


def adalora():
    model = with_adapter("AdaLoraConfig", init_r=4, target_r=1, tinit=1, tfinal=1, deltaT=1, total_step=8)

    def allocate(index):
        model.base_model.update_and_allocate(index)
        return torch.cat(
            [torch.zeros(1), *(each.flatten() for each in model.base_model.rankallocator.exp_avg_ipt.values())]
        )

    return language_trainer(model, after=allocate)


def dynamic_rope():
    scaling = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = language_model("llama", max_position_embeddings=8, rope_parameters=scaling)
    lengths = [10, 12, 24, 12, 10, 12]
    return {"model": model}, lambda index: model(tokens(lengths[index])).logits


def observed():
    model = nn.Sequential(nn.Linear(4, 4), torch.ao.quantization.FakeQuantize(), nn.Linear(4, 1))
    return trainer(model)


_VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "image_size": 16}
_TORCH_OPTIMIZERS = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"

EXACT = {
    **{f"torch {name}": partial(optimized, f"torch.optim.{name}") for name in _TORCH_OPTIMIZERS.split()},
    "torch OneCycleLR": partial(scheduled, partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=8)),
    "torch CyclicLR": partial(scheduled, partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=2)),
    "torch warm restarts": partial(scheduled, partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2, T_mult=2)),
    "torch ReduceLROnPlateau": partial(scheduled, partial(lr_scheduler.ReduceLROnPlateau, patience=2), 1.0),
    "torch SequentialLR": partial(scheduled, in_sequence),
    "torch ChainedScheduler": partial(scheduled, chained),
    "torch SWALR": partial(scheduled, partial(swa_utils.SWALR, swa_lr=0.01, anneal_epochs=5)),
    "torch SWA": torch_average,
    "torch EMA": partial(torch_average, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True),
    "torch FakeQuantize": observed,
}

EXACT_FROM_OTHER_PACKAGES = {
    "transformers Adafactor": partial(optimized, "transformers.optimization.Adafactor"),
    "galore GaLoreAdamW without a projector": partial(optimized, "galore_torch.GaLoreAdamW"),
    "schedulefree AdamW": partial(optimized, "schedulefree.AdamWScheduleFree"),
    **{
        f"pytorch-optimizer {name}": partial(optimized, f"pytorch_optimizer.{name}")
        for name in ("Adan", "CAME", "Kron", "Lion", "MADGRAD", "Prodigy", "Ranger", "Shampoo", "SOAP")
    },
    "pytorch-optimizer Lookahead": looking_ahead,
    "pytorch-optimizer SAM": sharpness_aware,
    "pytorch-optimizer REX": partial(scheduled, lambda it: named("pytorch_optimizer.REXScheduler")(it, 8, 0.1)),
    "ema-pytorch EMA": partial(ema_pytorch_average, "EMA", update_after_step=1),
    "ema-pytorch KarrasEMA": partial(ema_pytorch_average, "KarrasEMA", sigma_rel=0.1),
    "torch-ema": torch_ema_average,
    **{
        f"transformers {name}": partial(scheduled_by_name, "transformers", name)
        for name in ("linear", "cosine_with_restarts", "polynomial", "inverse_sqrt")
    },
    "diffusers cosine": partial(scheduled_by_name, "diffusers", "cosine"),
    "diffusers piecewise": partial(scheduled_by_name, "diffusers", "piecewise_constant", step_rules="1:2,0.1:4,0.01"),
    "diffusers EMAModel": diffusers_average,
    "diffusers EMAModel with a warm-up": partial(diffusers_average, use_ema_warmup=True, foreach=True),
    **{
        f"transformers {family}": lambda family=family: language_trainer(language_model(family))
        for family in ("bert", "mixtral", "qwen3", "t5")
    },
    "transformers ViT": partial(vision_model, "vit", **_VIT),
    "transformers ResNet": partial(vision_model, "resnet", embedding_size=4, hidden_sizes=[8], depths=[1]),
    "PEFT VeRA": lambda: language_trainer(with_adapter("VeraConfig", r=2)),
}

WARNED = {
    "PEFT AdaLoRA": (adalora, "rankallocator.exp_avg_ipt"),
    "transformers dynamic RoPE": (dynamic_rope, "rotary_emb.max_seq_len_cached"),
}


@pytest.mark.parametrize("name", EXACT)
def test_those_of_torch_are_exact(run, name):
    assert_exact_and_silent(run, EXACT[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT_FROM_OTHER_PACKAGES)
def test_those_of_other_packages_are_exact(run, name):
    assert_exact_and_silent(run, EXACT_FROM_OTHER_PACKAGES[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", WARNED)
def test_those_that_keep_state_to_themselves_are_warned_of(run, name):
    set_up, path = WARNED[name]
    outcome = trial(run, set_up)
    assert not outcome.is_exact
    assert path in " ".join(outcome.warnings)
