"""Ordinary set-ups change many attributes that are no state. Each of these resumes exactly, and gets no warning."""

import copy
import functools
import logging
import random
import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import torchkeep as tk
from tests.processes import in_new_process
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

pytestmark = pytest.mark.slow


def evaluating(model, inputs):
    def evaluate(index):
        model.eval()
        with torch.no_grad():
            return model(inputs)

    return evaluate


def switching_modes():
    model = small()
    return trainer(model, after=evaluating(model, torch.ones(2, 4)))


def recurrent(kind):
    model = kind(4, 4, 2)
    return trainer(model, lambda: model(torch.randn(5, 2, 4))[0].square().mean())


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    return trainer(
        model, lambda: model(torch.randn(2, 3, 4))[..., 0].mean(), after=evaluating(model, torch.ones(1, 3, 4))
    )


def reparametrised(change):
    model = small()
    change(model[0])
    return trainer(model, after=evaluating(model, torch.ones(2, 4)))


def lazy():
    return trainer(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 1)))


def hooked():
    def keep_output(layer, inputs, output):
        layer.output = output.detach()

    model, handles = small(), []
    model.handles = handles
    model[0].register_forward_hook(keep_output)
    return trainer(model, after=lambda index: handles.append(model[3].register_forward_pre_hook(lambda *_: None)))


def recomputed():
    model = small()
    return trainer(model, lambda: checkpoint(model, torch.randn(6, 4), use_reentrant=False).square().mean())


def compiled():
    return trainer(torch.compile(small(), backend="eager"))


def compiled_in_place():
    model = small()
    return trainer(model, after=lambda index: model[0].compile(backend="eager"))


def scripted():
    return trainer(torch.jit.script(small()))


def with_scaler():
    model, scaler = small(), torch.amp.GradScaler("cpu", growth_interval=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)

    def step(index):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = model(torch.randn(6, 4)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss * scaler.get_scale()

    return {"model": model, "optimizer": optimizer, "scaler": scaler}, step


def with_lbfgs():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def step(index):
        inputs = torch.randn(8, 4)

        def loss():
            optimizer.zero_grad()
            value = (model(inputs) - inputs[:, :1].sin()).square().mean()
            value.backward()
            return value

        return optimizer.step(loss)

    return {"model": model, "optimizer": optimizer}, step


class HandWritten(nn.Module):
    """It has the caches, results and handles that hand-written models tend to have."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.shortcuts = [self.linear, self.linear.weight]
        self.log, self.rng, self.numpy_rng = logging.getLogger("test"), random.SystemRandom(), np.random.random.__self__
        self.scale = torch.full((4,), 0.5, dtype=torch.float64)
        self.attention, self.cos_cached, self.length_cached, self.mask_cache = None, None, 0, {}

    @functools.cached_property
    def offset(self):
        return torch.arange(4.0)

    def forward(self, inputs):
        length = len(inputs)
        if length != self.length_cached:
            self.length_cached, self.cos_cached = length, torch.arange(length).cos()[:, None]
        if length not in self.mask_cache:
            self.mask_cache[length] = torch.ones(length, 4).tril()
        self.scale = self.scale.to(inputs)
        self.numpy_rng.random()
        self.attention = self.linear(inputs).softmax(-1)
        if self.training:
            self.balance_loss = self.attention.var()
        return self.attention * self.cos_cached * self.mask_cache[length] * self.scale + self.offset


def hand_written():
    model = HandWritten()
    return trainer(model, after=evaluating(model, torch.ones(2, 4)))


class Records(nn.Module):
    """It keeps things for logging, and builds its mask when it first needs it."""

    def __init__(self):
        super().__init__()
        self.linear, self.keeps_attention = nn.Linear(4, 4), True
        self.mask, self.attention, self.statistics = None, None, {}

    def forward(self, inputs):
        length = len(inputs)
        self.input_shape, self.length = inputs.shape, length
        if self.mask is None or self.mask.size(0) < length:
            self.mask = torch.ones(length, 4).tril()
        attention = self.linear(inputs).softmax(-1)
        if self.keeps_attention:
            self.attention = attention.detach()
        self.last_entropy = -(attention * attention.log()).sum().item()
        self.statistics["largest"] = attention.max().item()
        return attention * self.mask[:length]


class BuildsItsMaskInAHelper(nn.Linear):
    mask = None

    def _causal_mask(self, length):
        return torch.log(torch.tril(torch.ones(length, length)))

    def forward(self, inputs):
        self.device = inputs.device
        if self.mask is None or self.mask.size(0) != len(inputs):
            self.mask = self._causal_mask(len(inputs)).to(inputs.device)
        return self.mask.softmax(-1) @ super().forward(inputs)


def always_frozen():
    model = small()
    model[1].eval()
    return {"model": model}, lambda index: model(torch.randn(6, 4))


def freezes_itself():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    return trainer(Frozen(*small()))


def with_teacher():
    model = small()
    model.teachers = [small().eval().requires_grad_(False)]
    return trainer(model, lambda: (model(torch.ones(6, 4).cumsum(0)) - model.teachers[0](torch.randn(6, 4))).std())


def sampling_from_an_average():
    model = small()
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=False)

    def sample(index):
        average.update_parameters(model)
        return average.module.eval()(torch.ones(2, 4))

    return trainer(model, after=sample, average=average)


def sampling_from_a_copy_inside():
    both = nn.ModuleDict({"student": small(), "teacher": small().requires_grad_(False)})

    def loss():
        inputs = torch.randn(6, 4)
        return (both.student(inputs) - both.teacher.eval()(inputs)).square().mean()

    return trainer(both, loss, optimizer=torch.optim.AdamW(both.student.parameters()))


class InFullPrecision(nn.Linear):
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(self, inputs):
        return super().forward(inputs)


TORCH = {
    "train and eval": switching_modes,
    "LSTM": partial(recurrent, nn.LSTM),
    "GRU": partial(recurrent, nn.GRU),
    "TransformerEncoder": encoder,
    "weight_norm": partial(reparametrised, parametrizations.weight_norm),
    "spectral_norm": partial(reparametrised, parametrizations.spectral_norm),
    "the older weight_norm": partial(reparametrised, nn.utils.weight_norm),
    "the older spectral_norm": partial(reparametrised, nn.utils.spectral_norm),
    "pruning": partial(reparametrised, partial(prune.l1_unstructured, name="weight", amount=0.5)),
    "lazy layers": lazy,
    "hooks": hooked,
    "gradient checkpointing": recomputed,
    "compiled": compiled,
    "compiled in place": compiled_in_place,
    "scripted": scripted,
    "autocast and a scaler": with_scaler,
    "LBFGS": with_lbfgs,
    "hand-written caches": hand_written,
    "records and a mask built on first use": lambda: trainer(Records()),
    "a mask from a helper, and the input's device": lambda: trainer(BuildsItsMaskInAHelper(4, 2)),
    "custom_fwd on a forward": lambda: trainer(InFullPrecision(4, 2)),
    "a frozen teacher": with_teacher,
    "an average that is put in eval mode": sampling_from_an_average,
    "a copy inside the model that is put in eval mode": sampling_from_a_copy_inside,
    "a layer that is frozen from the start": always_frozen,
    "a model that freezes a layer itself": freezes_itself,
}


def generating(build, **options):
    model = build()

    def generate(index):
        return model.eval().generate(input_ids=tokens(3 + index), max_new_tokens=2, do_sample=True, **options)

    return language_trainer(model, after=generate)


def with_gradient_checkpointing():
    model = language_model("llama")

    def switch_on(index):
        model.gradient_checkpointing_enable()
        model.enable_input_require_grads()
        model.config.use_cache = False

    return language_trainer(model, after=switch_on)


def exporting(build):
    model = build()

    def export(index):
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)

    return language_trainer(model, after=export)


def with_all_outputs():
    model = language_model("gpt2", attn_implementation="eager")
    return language_trainer(model, after=lambda _: model(tokens(), output_attentions=True, output_hidden_states=True))


def compiled_language_model():
    return language_trainer(torch.compile(language_model("gpt2", n_layer=1), backend="eager"))


def lora(**settings):
    return with_adapter("LoraConfig", r=2, **settings)


def with_reference_pass():
    model = lora()

    def reference(index):
        with model.disable_adapter(), torch.no_grad():
            return model(input_ids=tokens()).logits

    state, step = language_trainer(model, after=reference)
    return {**state, "model": tk.subset(model)}, step


def accelerated():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model = small()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    return trainer(model, optimizer=optimizer, after=lambda _: scheduler.step(), scheduler=scheduler)


def unet():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "layers_per_block": 1}
    return diffusers.UNet2DModel(4, 1, 1, block_out_channels=[8], norm_num_groups=2, **blocks)


def denoising(model, **options):
    noise = pytest.importorskip("diffusers").DDPMScheduler(10)

    def loss():
        times, added = torch.randint(10, (2,)), torch.randn(2, 1, 4, 4)
        return (model(noise.add_noise(torch.ones_like(added), added, times), times).sample - added).square().mean()

    return trainer(model, loss, **options)


def sampling():
    model, diffusers = unet(), pytest.importorskip("diffusers")

    def sample(index):
        model.enable_gradient_checkpointing()
        pipeline = diffusers.DDPMPipeline(model, diffusers.DDPMScheduler(10))
        pipeline.set_progress_bar_config(disable=True)
        return torch.as_tensor(pipeline(num_inference_steps=2, output_type="np").images)

    return denoising(model, after=sample)


def sampling_with_its_own_schedule():
    model = unet()
    model.schedule = pytest.importorskip("diffusers").DDIMScheduler(10)
    return denoising(model, after=lambda index: model.schedule.set_timesteps(2 + index))


def autoencoder():
    model = pytest.importorskip("diffusers").AutoencoderKL(1, 1, block_out_channels=[4], norm_num_groups=2)
    return trainer(model, lambda: model(torch.randn(2, 1, 4, 4), sample_posterior=True).sample.square().mean())


def diffusion_transformer():
    model = pytest.importorskip("diffusers").DiTTransformer2DModel(2, 4, 1, 1, 1, sample_size=4, num_embeds_ada_norm=4)
    labels = torch.arange(2)
    return trainer(model, lambda: model(torch.randn(2, 1, 4, 4), labels, labels).sample.square().mean())


def with_a_copy():
    model = language_model("gpt2")
    return language_trainer(model, after=lambda _: copy.deepcopy(model).half())


LIBRARIES = {
    "GPT-2 generates": partial(generating, partial(language_model, "gpt2")),
    "Llama generates": partial(generating, partial(language_model, "llama")),
    "a static cache": partial(generating, partial(language_model, "llama"), cache_implementation="static"),
    "a sliding cache": partial(generating, partial(language_model, "gemma2")),
    "Mamba generates": partial(generating, partial(language_model, "mamba")),
    "T5 searches beams": partial(generating, partial(language_model, "t5"), num_beams=2),
    "gradient checkpointing": with_gradient_checkpointing,
    "save_pretrained": partial(exporting, partial(language_model, "gpt2")),
    "attentions and hidden states": with_all_outputs,
    "copied": with_a_copy,
    "LoRA generates": partial(generating, lora),
    "LoRA is exported": partial(exporting, lora),
    "LoRA is switched off for a pass": with_reference_pass,
    "DoRA generates": partial(generating, partial(lora, use_dora=True)),
    "IA3": partial(generating, partial(with_adapter, "IA3Config")),
    "prefix tuning": partial(generating, partial(with_adapter, "PrefixTuningConfig", num_virtual_tokens=2)),
    "prompt tuning": partial(generating, partial(with_adapter, "PromptTuningConfig", num_virtual_tokens=2)),
    "Accelerate": accelerated,
    "a UNet": lambda: denoising(unet()),
    "a pipeline samples": sampling,
    "set_timesteps": sampling_with_its_own_schedule,
    "a VAE": autoencoder,
    "a DiT": diffusion_transformer,
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TORCH)
def test_set_ups_of_torch_are_silent(run, name):
    assert_exact_and_silent(run, TORCH[name])


@pytest.mark.parametrize("name", LIBRARIES)
def test_set_ups_of_other_libraries_are_silent(run, name):
    assert_exact_and_silent(run, LIBRARIES[name])


def test_a_compiled_language_model_is_silent(run):
    assert_exact_and_silent(run, compiled_language_model)


def _train_in_a_process_group(directory):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def under_ddp():
        return language_trainer(nn.parallel.DistributedDataParallel(language_model("gpt2")))

    def with_zero():
        model = nn.parallel.DistributedDataParallel(small())
        return trainer(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))

    def with_communication_hook():
        def count(state, bucket):
            state.calls += 1
            return allreduce_hook(None, bucket)

        model = nn.parallel.DistributedDataParallel(small())
        model.register_comm_hook(SimpleNamespace(calls=0), count)
        return trainer(model)

    dist.init_process_group("gloo", init_method=f"file://{directory}/meeting", rank=0, world_size=1)
    assert_exact_and_silent(directory / "ddp", under_ddp)
    assert_exact_and_silent(directory / "zero", with_zero)
    assert_exact_and_silent(directory / "fsdp", lambda: trainer(fully_shard(small())))
    (warning,) = trial(directory / "hook", with_communication_hook).warnings
    assert "model._comm_hooks[0][1].calls" in warning
    dist.destroy_process_group()


def test_ddp_zero_and_fsdp_are_silent_but_for_the_state_of_a_communication_hook(tmp_path):
    pytest.importorskip("transformers")
    in_new_process(_train_in_a_process_group, tmp_path)
