"""A small job that trains with a DeepSpeed engine, or without, and what DeepSpeed itself says of its state."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchkeep as tk
from tests.deepspeed_runs.starting import engine_config

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Net(nn.Module):
    """Its parameters are tied, frozen, of no to three dimensions, and of sizes that no number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 7)
        self.convolution = nn.Conv1d(7, 5, 3, padding=1)
        self.frozen = nn.Linear(5, 13).requires_grad_(False)
        self.norm = nn.LayerNorm(13)
        self.mix = nn.Sequential(nn.Dropout(0.2), nn.Linear(13, 7))
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens):
        self.seen += tokens.sum()
        hidden = self.convolution(self.embedding(tokens).transpose(1, 2)).transpose(1, 2)
        logits = self.head(self.mix(self.norm(self.frozen(hidden)))) * self.scale
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())


def new_net(seed):
    torch.manual_seed(seed)
    return Net()


def adam_for(model, kind=torch.optim.AdamW):
    """It has two groups, and the frozen parameters too, as `AdamW(model.parameters())` would."""
    matrices = [parameter for name, parameter in model.named_parameters() if name.endswith("weight")]
    others = [parameter for name, parameter in model.named_parameters() if not name.endswith("weight")]
    return kind([{"params": matrices}, {"params": others, "weight_decay": 0.0, "lr": 0.02}], lr=0.01)


def schedule_for(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.8)


def new_loader():
    dataset = TensorDataset(torch.randint(11, (48, 6), generator=torch.Generator().manual_seed(0)))
    return DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset) if dist.is_initialized() else None)


@dataclass(frozen=True)
class Setup:
    """How an engine is configured. `zero` amends the config's "zero_optimization", and `more` the config itself."""

    stage: int
    precision: str = "bf16"
    accumulation: int = 1
    zero: dict = field(default_factory=dict)
    more: dict = field(default_factory=dict)

    def __str__(self):
        accumulation = [f"by{self.accumulation}"] * (self.accumulation > 1)
        return "-".join([f"stage{self.stage}", self.precision, *accumulation, *self.zero, *self.more])

    def config(self):
        zero = dict(self.zero)
        if self.stage == 3:  # the smallest parameters are kept whole, and the others are not
            zero.setdefault("stage3_param_persistence_threshold", 10)
        config = engine_config(self.stage, self.precision, self.accumulation, **zero)
        # Without a wrapper of the optimizer, DeepSpeed cannot clip a parameter of no dimensions.
        config["gradient_clipping"] = 0.0 if (self.stage, self.precision) == (0, "fp32") else 1.0
        if self.precision == "fp16":  # the scale overflows, falls and rises within a few steps
            config["fp16"] |= {"initial_scale_power": 17, "loss_scale_window": 2, "hysteresis": 2}
        return config | self.more

    def engine(self, model, optimizer=None):
        import deepspeed

        optimizer = optimizer or adam_for(model)
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, lr_scheduler=schedule_for, config=self.config()
        )
        return engine


def state_of(engine):
    return {"model": engine, "optimizer": engine.optimizer, "scheduler": engine.lr_scheduler}


def take_batch(engine, tokens):
    loss = engine(tokens)
    engine.backward(loss)
    engine.step()
    return loss.item()


def train(engine, batches):
    """Take some batches that are the same in every call. The dropout goes on from the global generator."""
    for _, (tokens,) in zip(range(batches), new_loader(), strict=False):
        take_batch(engine, tokens)
    return engine


def weights_in_use(model):
    """Return the whole parameters as the next forward pass would see them."""
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def seen_by_deepspeed(engine):
    """Return each trainable parameter's whole master and moments, through DeepSpeed's own functions."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    trained = {name: parameter for name, parameter in engine.module.named_parameters() if parameter.requires_grad}
    if engine.zero_optimization_stage() in (1, 2):  # by itself it links only the first group's moments
        engine.optimizer._relink_hp_params_optimizer_state()  # noqa: SLF001
    if engine.zero_optimization_stage() > 0:
        return {
            name: {
                "weight": safe_get_full_fp32_param(parameter),
                **{key: safe_get_full_optimizer_state(parameter, key) for key in ("exp_avg", "exp_avg_sq")},
            }
            for name, parameter in trained.items()
        }
    inner, masters = engine.basic_optimizer, {}
    if engine.optimizer is not inner:
        for pair in zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True):
            masters.update(zip(*pair, strict=True))
    return seen_in_optimizer({name: masters.get(parameter, parameter) for name, parameter in trained.items()}, inner)


def seen_in_optimizer(parameters, optimizer):
    """The same for an ordinary optimizer, whose tensors may be those of FSDP2."""

    def whole(tensor):
        return getattr(tensor, "full_tensor", tensor.clone)().detach()

    return {
        name: {
            "weight": whole(parameter),
            **{key: whole(optimizer.state[parameter][key]) for key in ("exp_avg", "exp_avg_sq")},
        }
        for name, parameter in parameters.items()
        if parameter.requires_grad
    }


def seen_in_checkpoint(path):
    contents = tk.read(path)
    return {
        name.removeprefix("model."): {
            "weight": contents["model"][name.removeprefix("model.")],
            **{key: state[key] for key in ("exp_avg", "exp_avg_sq")},
        }
        for name, state in contents["optimizer"]["state"].items()
        if state
    }
