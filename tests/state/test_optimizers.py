from functools import partial

import pytest
import torch
from torch import nn, optim

import torchkeep as tk
from tests.runs import (
    assert_continues,
    contents,
    network,
    refusal,
    resume_elsewhere,
    save_once,
    train,
    training,
)
from tests.sameness import assert_same, by_key


def two_layers(order, grouped=False):
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in order})
    groups = [{"params": model[name].parameters(), "lr": {"a": 0.1, "b": 0.2}[name]} for name in order]
    return {"model": model, "optimizer": optim.Adam(groups if grouped else model.parameters())}


def descend(state):
    """Train every parameter that the optimizer holds, each towards a target of its own."""
    optimizer = state["optimizer"]
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    for _ in range(3):
        optimizer.zero_grad()
        sum((p - torch.randn_like(p)).abs().square().sum() for p in parameters).backward()
        optimizer.step()


def moments(state):
    optimizer = state["optimizer"]
    rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    named = state["model"].named_parameters()
    return contents(by_key({name: (p, rates[p], by_key(optimizer.state[p])) for name, p in named}))


@pytest.mark.parametrize("grouped", [False, True])
def test_layers_declared_in_another_order_get_their_own_moments(run, grouped):
    state = two_layers("ab", grouped)
    descend(state)
    save_once(run, state)
    assert_same(resume_elsewhere(run, partial(two_layers, "ba", grouped), then=moments).result, moments(state))


def grouped_as(layout):
    model, other, bare = network(), network(), nn.Parameter(torch.randn(3))
    state = {"model": model}
    groups = [{"params": list(model.parameters())}]
    match layout:
        case "an empty group":
            groups = [{"params": [], "lr": 0.5}, *groups, {"params": [], "lr": 0.25}]
        case "a group each":
            groups = [
                {"params": [p], "name": name, "scale": torch.rand(1).item()} for name, p in model.named_parameters()
            ]
        case "named parameters":
            groups = list(model.named_parameters())
        case "never a gradient":
            model.body.weight.requires_grad_(False)
        case "two models":
            state["other"] = other
            groups.append({"params": other.parameters(), "betas": (0.5, 0.9)})
        case "a model in a dict":
            state["more"] = {"nets": {"critic": other}}
            groups.append({"params": other.parameters()})
        case "a layer in two models":
            other.body = model.body
            state["other"] = other
        case "tied weights":
            model.fc.weight = model.body.weight
            groups = list(model.parameters())
        case "bare parameters":
            groups.append({"params": [bare, nn.Parameter(torch.randn(3))]})
        case "a parameter as an entry":
            state["temperature"] = bare
            groups.append({"params": [bare]})
        case "no model":
            state = {}
    return {"optimizer": optim.AdamW(groups, lr=0.01), **state}


@pytest.mark.parametrize(
    "layout",
    [
        *("an empty group", "a group each", "named parameters", "never a gradient", "two models", "a model in a dict"),
        *("a layer in two models", "tied weights", "bare parameters", "a parameter as an entry", "no model"),
    ],
)
def test_any_grouping_of_parameters_continues(run, layout):
    assert_continues(run, partial(grouped_as, layout), descend)


def unfreezing(unfrozen):
    model = network()
    optimizer = optim.Adam(model.fc.parameters())
    if unfrozen:
        optimizer.add_param_group({"params": model.body.parameters()})
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("saved_unfrozen", [True, False])
def test_a_group_on_one_side_only_is_an_error_naming_its_parameters(run, saved_unfrozen):
    state = unfreezing(saved_unfrozen)
    descend(state)
    save_once(run, state)
    message = refusal(tk.MismatchError, run, partial(unfreezing, not saved_unfrozen))
    assert "body" in message
    assert "Build the optimizer as it was" in message


def test_a_lenient_resume_without_a_group_puts_no_state_on_the_wrong_parameter(run):
    state = unfreezing(True)
    descend(state)
    save_once(run, state)
    outcome = resume_elsewhere(run, partial(unfreezing, False), strict=False, warns=True)
    assert_same(outcome.state["optimizer"], contents(state["optimizer"])[:1])


OPTIMIZERS = {
    "momentum": partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
    "stateless": partial(optim.SGD, lr=0.01),
    "fused": partial(optim.Adam, fused=True),
    "foreach": partial(optim.AdamW, foreach=True, amsgrad=True),
    "tensor rate": lambda parameters: optim.Adam(parameters, lr=torch.rand(()) / 100),
    "adagrad": optim.Adagrad,
    "nadam": optim.NAdam,
    "asgd": optim.ASGD,
    "adafactor": optim.Adafactor,
}


def optimized_by(kind, dtype=torch.float32):
    model = nn.Linear(4, 4, dtype=dtype)
    return {"model": model, "optimizer": OPTIMIZERS[kind](model.parameters())}


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, torch.float32) for kind in OPTIMIZERS), ("nadam", torch.bfloat16), ("foreach", torch.complex64)],
    ids=str,
)
def test_each_kind_of_optimizer_continues(run, kind, dtype):
    assert_continues(run, partial(optimized_by, kind, dtype), descend)


class MasterWeights(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state.setdefault("master", p.float()).sub_(p.grad.float(), alpha=1e-3)
            state.setdefault("updates", torch.zeros(2, dtype=torch.int64)).add_(1001)
            state["mode"] = "warm"
            p.copy_(state["master"])


def mixed_precision():
    model = network().bfloat16()
    return {"model": model, "optimizer": MasterWeights(model.parameters())}


def test_wide_optimizer_state_of_narrow_parameters_keeps_its_dtype(run):
    assert_continues(run, mixed_precision, descend)


def lbfgs():
    model = network().eval()
    return {"model": model, "optimizer": optim.LBFGS(model.parameters(), lr=0.1, max_iter=2, history_size=3)}


def search(state):
    def loss():
        state["optimizer"].zero_grad()
        value = state["model"](torch.eye(4)).sub(1).square().sum()
        value.backward()
        return value

    return [state["optimizer"].step(loss).item() for _ in range(3)]


def test_lbfgs_continues_with_its_history(run):
    assert_continues(run, lbfgs, search)


def sparse_embedding():
    model = nn.Embedding(10, 4, sparse=True)
    return {"model": model, "optimizer": optim.SparseAdam(model.parameters())}


def look_up(state):
    for _ in range(3):
        state["optimizer"].zero_grad()
        state["model"](torch.randint(10, (4,))).square().sum().backward()
        state["optimizer"].step()


def test_sparse_adam_continues(run):
    assert_continues(run, sparse_embedding, look_up)


def already_trained():
    state = training()
    train(state)
    return state


def test_a_save_from_before_the_first_step_clears_the_live_moments(run):
    state = training()
    save_once(run, state, step=0)
    assert_same(resume_elsewhere(run, already_trained).state, contents(state))


def accumulating(build, set_to_none=True):
    return build() | {"loop": {"micro": 0, "set_to_none": set_to_none}}


def accumulate(state):
    """Six micro-batches, with a step after every fourth."""
    model, optimizer, loop = state["model"], state["optimizer"], state["loop"]
    for _ in range(6):
        batch = torch.randint(10, (4,)) if isinstance(model, nn.Embedding) else torch.randn(8, 4)
        model(batch).square().mean().backward()
        loop["micro"] += 1
        if loop["micro"] % 4 == 0:
            optimizer.step()
            optimizer.zero_grad(loop["set_to_none"])


@pytest.mark.parametrize(
    ("build", "set_to_none", "background"),
    [(training, True, True), (training, False, True), (training, True, False), (sparse_embedding, True, True)],
)
def test_a_save_in_the_middle_of_gradient_accumulation_is_exact(run, build, set_to_none, background):
    assert_continues(run, partial(accumulating, build, set_to_none), accumulate, background=background)


def gradients(state):
    return contents([p.grad for p in state["model"].parameters()])


@pytest.mark.parametrize("steps", [0, 2])
def test_pending_gradients_come_back_after_steps_that_the_checkpointer_saw(run, steps):
    state = training()
    with tk.Checkpointer(run, state) as ckpt:
        train(state, steps)
        state["optimizer"].zero_grad()
        state["model"](torch.randn(8, 4)).sum().backward()
        ckpt.save(1)
    assert_same(resume_elsewhere(run, training, then=gradients).result, gradients(state))


def test_gradients_that_a_step_has_used_are_not_stored(run):
    state = training()
    with tk.Checkpointer(run, state) as ckpt:
        train(state)
        ckpt.save(1)
    assert resume_elsewhere(run, training, then=gradients).result == [None] * 4
