"""Has DeepSpeed write its own checkpoints, and notes beside each what the live engine held."""

import contextlib
import os
import warnings
from collections import OrderedDict
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import torchkeep as tk
from tests.deepspeed_runs.starting import engine_config

STEPS = 2
CASES = {
    **{f"{stage}-{precision}": (stage, precision, {}) for stage in range(4) for precision in ("fp32", "bf16", "fp16")},
    "0-fused": (0, "bf16", {}),
    "0-lookalikes": (0, "bf16", {}),
    "1-fp32-gradients": (1, "bf16", {}),
    "1-elastic": (1, "bf16", {"elastic_checkpoint": True}),
    "2-aligned": (2, "bf16", {"parameter_alignment": True}),
    "2-round-robin": (2, "fp32", {"round_robin_gradients": True}),
    "2-offloaded": (2, "bf16", {"offload_optimizer": {"device": "cpu"}}),
    "3-sub-groups": (3, "bf16", {"sub_group_size": 20}),
    "3-without-frozen": (3, "bf16", {}),
    "3-unoptimized": (3, "fp32", {}),
}


class Network(nn.Module):
    """It has odd sizes, frozen and tied weights, a module with two names, and buffers."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 5)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.mix = nn.Conv1d(3, 3, 3, padding=1)
        self.norms = nn.Sequential(nn.LayerNorm(5), nn.LayerNorm(5))
        self.inner = nn.Linear(5, 5)
        self.again = self.inner
        self.head = nn.Linear(5, 11)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("shift", torch.randn(5).bfloat16())
        self.register_buffer("count", torch.tensor(7))

    def forward(self, tokens):
        hidden = self.norms(self.mix(self.frozen(self.embedding(tokens))))
        hidden = hidden + self.shift.to(hidden.dtype)
        return (self.head(self.again(self.inner(hidden).tanh())) * self.gain).float().square().mean()


def adam_for(model, leave_out=()):
    trained = [parameter for name, parameter in model.named_parameters() if name not in leave_out]
    trained = [parameter for parameter in trained if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": 0.1},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    # At this rate the norms' weights stay 1 in bf16, and only their masters tell them apart.
    return torch.optim.AdamW(groups, lr=1e-4)


def schedule_for(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.9)


def language_model():
    import transformers

    config = transformers.GPT2Config(
        n_layer=1, n_embd=8, n_head=2, n_positions=8, vocab_size=16, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


def write_all(root):
    warnings.simplefilter("ignore")
    os.environ["HF_HUB_OFFLINE"] = "1"
    for case in CASES:
        _write_with_engine(root, case)
        if case == "2-fp16":  # Before any engine of stage 3, after which this process rounds differently.
            for stage in (1, 2):
                _continue_with_torchkeep(root, stage)
    _write_with_lightning(root)
    with mock.patch("torch.save", _save_whole):
        _write_with_accelerate(root)
        for case in ("trainer-2", "trainer-3", "trainer-lora"):
            _write_with_trainer(root, case)


def _save_whole(value, path, save=torch.save, **options):
    """On a CPU, Accelerate takes each rank for the first, and two that wrote one file at once would garble it."""
    draft = f"{path}.{dist.get_rank()}"
    save(value, draft, **options)
    os.replace(draft, path)


def _tokens():
    return torch.randint(11, (4, 3))


def _write_with_engine(root, case):
    import deepspeed
    from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
    from deepspeed.utils import zero_to_fp32

    stage, precision, options = CASES[case]
    config = engine_config(stage, precision, **options) | {"gradient_clipping": 0}
    if precision == "fp16":
        config["fp16"]["initial_scale_power"] = 4
    if case == "1-fp32-gradients":
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    torch.manual_seed(0)
    model = Network()
    leave_out = {"0-lookalikes": ["norms.0.weight"], "3-unoptimized": ["gain"]}.get(case, [])
    adam = adam_for(model, leave_out)
    named_groups = [[_name_of(model, parameter) for parameter in group["params"]] for group in adam.param_groups]
    # DeepSpeed flattens the groups only for its FusedAdam, which needs a GPU.
    as_fused = mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW)
    with as_fused if case == "0-fused" else contextlib.nullcontext():
        engine, *_ = deepspeed.initialize(model=model, optimizer=adam, lr_scheduler=schedule_for, config=config)
    assert isinstance(engine.optimizer, FP16_Optimizer) == (case == "0-fused")
    torch.manual_seed(dist.get_rank())
    for _ in range(STEPS):
        engine.backward(engine(_tokens()))
        engine.step()
    engine.save_checkpoint(root / case, client_state={"note": "mine"}, exclude_frozen_parameters="frozen" in case)
    if case != "2-round-robin":  # DeepSpeed's getters do not know of that order. It trains as "2-fp32" does.
        _note(root, case, engine, named_groups)
    if stage and dist.get_rank() == 0 and case != "1-fp32-gradients":  # That optimizer's files are refused by it.
        zero_to_fp32.convert_zero_checkpoint_to_state_dict(root / case, root / f"{case}.zero_to_fp32")
    if case == "2-fp16":
        _take_the_next_step(engine)
        engine.save_checkpoint(root, tag="later", save_latest=False)
    engine.destroy()


def _take_the_next_step(engine):
    torch.manual_seed(10 + dist.get_rank())
    engine.backward(engine(_tokens()))
    engine.step()


def _continue_with_torchkeep(root, stage):
    import deepspeed

    model = Network()
    config = engine_config(stage, "fp16") | {"gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam_for(model), lr_scheduler=schedule_for, config=config)
    state = {"model": engine, "optimizer": engine.optimizer, "scheduler": engine.lr_scheduler}
    with tk.Checkpointer(root / f"continued-{stage}", state) as checkpointer:
        checkpointer.resume(initial=root / "2-fp16")
        _take_the_next_step(engine)
    _note(root, f"continued-{stage}", engine)
    assert (engine.global_steps, engine.optimizer.loss_scale) == (STEPS + 1, 16)
    engine.destroy()


def _name_of(model, parameter):
    return next(name for name, own in model.named_parameters() if own is parameter)


def _note(root, case, engine, named_groups=None):
    """Save the engine's whole weights and Adam's moments by name, as DeepSpeed's own functions give them."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    parameters = dict(engine.module.named_parameters())
    with deepspeed.zero.GatheredParameters(list(parameters.values())):
        weights = OrderedDict((name, _widened(value)) for name, value in engine.module.state_dict().items())
    masters, state = {}, {}
    if engine.zero_optimization_stage() == 0:
        masters, state = _held_without_zero(engine, parameters, named_groups)
    else:
        # DeepSpeed's getters would know of the first group's state alone.
        getattr(engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
        for name, parameter in parameters.items():
            if parameter.requires_grad and (named_groups is None or any(name in group for group in named_groups)):
                masters[name] = safe_get_full_fp32_param(parameter)
                state[name] = {key: safe_get_full_optimizer_state(parameter, key) for key in ("exp_avg", "exp_avg_sq")}
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        weights[name] = masters.get(_name_of(engine.module, parameter), weights[name]).detach()
    if dist.get_rank() == 0:
        torch.save({"weights": weights, "state": state, "groups": named_groups}, root / f"{case}.held")


def _held_without_zero(engine, parameters, named_groups):
    adam = getattr(engine.optimizer, "optimizer", engine.optimizer)
    masters, state = {}, {}
    for names, group in zip(named_groups, adam.param_groups, strict=True):
        sizes = [parameters[name].numel() for name in names]

        def by_name(tensors, names=names, sizes=sizes):
            parts = torch.cat([tensor.detach().flatten() for tensor in tensors]).split(sizes)
            return {name: part.view(parameters[name].shape) for name, part in zip(names, parts, strict=True)}

        masters |= by_name(group["params"])
        for key in ("exp_avg", "exp_avg_sq"):
            for name, part in by_name(adam.state[master][key] for master in group["params"]).items():
                state.setdefault(name, {})[key] = part
    return masters, state


def _widened(tensor):
    return tensor.float().clone() if tensor.is_floating_point() else tensor.clone()


def _write_with_lightning(root):
    import lightning
    from lightning.pytorch.strategies import DeepSpeedStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, batch):
            return self.network(batch)

        def configure_optimizers(self):
            adam = adam_for(self)
            return [adam], [{"scheduler": schedule_for(adam), "interval": "step"}]

    class OnCpu(DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):  # Lightning's own insists on CUDA.
            self.set_world_ranks()

    config = engine_config(3)
    del config["gradient_accumulation_steps"]
    strategy = OnCpu(config=config, cluster_environment=lightning.fabric.plugins.environments.TorchElasticEnvironment())
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=STEPS, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randint(11, (32, 3)), batch_size=4))
    trainer.save_checkpoint(root / "lightning.ckpt")
    _note(root, "lightning.ckpt", strategy.deepspeed_engine)


def _write_with_accelerate(root):
    import accelerate

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    plugins = {name: accelerate.DeepSpeedPlugin(hf_ds_config=engine_config(2)) for name in ("first", "second")}
    accelerator = accelerate.Accelerator(deepspeed_plugins=plugins)
    for name in plugins:
        accelerator.state.select_deepspeed_plugin(name)
        model = Network()
        adam = adam_for(model)
        engine, *_ = accelerator.prepare(model, adam, schedule_for(adam))
        for _ in range(STEPS):
            engine.backward(engine(_tokens()))
            engine.step()
        _note(root, f"accelerate-{name}", engine)
    accelerator.save_state(root / "accelerate")


def _write_with_trainer(root, case):
    import transformers

    config = engine_config(3 if case == "trainer-3" else 2, "fp16")
    config["fp16"]["initial_scale_power"] = 4
    arguments = transformers.TrainingArguments(
        root / case,
        max_steps=STEPS,
        save_steps=STEPS,
        per_device_train_batch_size=4,
        deepspeed=config,
        fp16=True,
        optim="adamw_torch",
        report_to=[],
        disable_tqdm=True,
    )
    model = with_lora(language_model()) if case == "trainer-lora" else language_model()
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (32, 4))]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    _note(root, case, trainer.model_wrapped)
