"""Optimizers of torch and of other packages resume exactly, and references into them stay good."""

import inspect

import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.runs import save_once
from tests.state.restarts import assert_exact, update

pytestmark = pytest.mark.slow

TORCH = [
    name
    for name, value in vars(torch.optim).items()
    if inspect.isclass(value) and issubclass(value, torch.optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
]
PROJECTED = {"rank": 4, "update_proj_gap": 4, "scale": 0.25, "proj_type": "std"}
# The module, the class, its arguments, and the settings of the group.
OPTIMIZERS = [
    *(("torch.optim", name, {}, {}) for name in TORCH),
    ("torch.optim", "AdamW", {"fused": True}, {}),
    *(("torchao.optim", name, {}, {}) for name in ("Adam8bit", "AdamW8bit", "AdamW4bit", "AdamWFp8", "_AdamW")),
    *(("bitsandbytes.optim", name, {}, {}) for name in ("AdamW8bit", "AdamW32bit", "Lion8bit", "AdEMAMix8bit")),
    ("galore_torch", "GaLoreAdamW", {"no_deprecation_warning": True}, PROJECTED),
    ("galore_torch", "GaLoreAdamW", {"no_deprecation_warning": True}, PROJECTED | {"proj_type": "full"}),
    ("galore_torch", "GaLoreAdafactor", {"relative_step": False, "beta1": 0.9}, PROJECTED),
    ("transformers.optimization", "Adafactor", {"relative_step": False, "beta1": 0.9}, {}),
    ("transformers.optimization", "Adafactor", {"lr": None}, {}),
]


@pytest.mark.parametrize(("module", "name", "arguments", "settings"), OPTIMIZERS)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_real_optimizer_resumes_exactly(tmp_path, monkeypatch, module, name, arguments, settings):
    optimizer_class = getattr(pytest.importorskip(module), name)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # torchao compiles its step, which is slow

    def build():
        # One weight is large enough for the low-bit optimizers to quantise its state, and one is not.
        model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh(), nn.Linear(64, 8, bias=False))
        optimizer = optimizer_class([{"params": list(model.parameters()), **settings}], **{"lr": 0.01} | arguments)
        return {"model": model, "optimizer": optimizer}, lambda _: update(model, optimizer, 64)

    assert_exact(tmp_path, build)


class Outer(torch.optim.Optimizer):
    """It steps other optimizers, which share its groups, as SAM does."""

    def __init__(self, parameters, attribute, in_list):
        super().__init__(parameters, {"lr": 0.1})
        inner = torch.optim.Adam(self.param_groups)
        self.param_groups = inner.param_groups
        self.step_inner = inner.step
        setattr(self, attribute, [inner] if in_list else inner)

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["exp_avg"] = state.get("exp_avg", 0) + parameter.grad
            parameter.grad.add_(state["exp_avg"])
        self.step_inner()


@pytest.mark.parametrize(("attribute", "in_list"), [("base", False), ("optimizer", False), ("_all", True)])
def test_an_optimizer_inside_another_resumes_and_follows_its_schedule(tmp_path, attribute, in_list):
    def build():
        model = nn.Linear(4, 4)
        optimizer = Outer(model.parameters(), attribute, in_list)

        def take_step(step):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            return update(model, optimizer)

        return {"model": model, "optimizer": optimizer}, take_step

    assert_exact(tmp_path, build)


def test_an_inner_optimizer_that_the_checkpoint_lacks_is_warned_of(run):
    model = nn.Linear(4, 4)
    optimizer = Outer(model.parameters(), "base", in_list=False)
    update(model, optimizer)
    del optimizer.base  # the first release stored only the outer one
    save_once(run, {"model": model, "optimizer": optimizer})
    with (
        tk.Checkpointer(run, {"model": model, "optimizer": Outer(model.parameters(), "base", in_list=False)}) as ckpt,
        pytest.warns(tk.InexactWarning, match=r"no state of optimizer\.base"),
    ):
        ckpt.resume()


class Wrapper:
    """It is no optimizer itself, as LARC is none."""

    def __init__(self, optimizer):
        self.optim = optimizer
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict


@pytest.mark.parametrize("kept", ["list", "group", "tensor", "state"])
@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper], ids=["bare", "wrapped"])
def test_a_reference_into_an_optimizer_works_after_a_resume(tmp_path, kept, wrap):
    def build():
        model, rate = nn.Linear(4, 4), torch.tensor(0.1)
        optimizer = torch.optim.Adam(model.parameters(), rate)
        groups, group, state = optimizer.param_groups, optimizer.param_groups[0], optimizer.state

        def take_step(_):
            if kept == "list":
                groups[0]["eps"] *= 10
            elif kept == "group":
                group["eps"] *= 10
            elif kept == "tensor":
                rate.mul_(0.5)
            elif state:
                state[model.bias]["exp_avg"].zero_()
            return update(model, optimizer)

        return {"model": model, "optimizer": wrap(optimizer)}, take_step

    assert_exact(tmp_path, build)


def test_groups_that_were_built_with_one_tensor_get_their_own_rates(tmp_path):
    def build():
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam([{"params": [model.weight]}, {"params": [model.bias]}], torch.tensor(0.1))

        def take_step(step):
            if step == 1:
                optimizer.param_groups[1]["lr"] = torch.tensor(0.5)
            return update(model, optimizer)

        return {"model": model, "optimizer": optimizer}, take_step

    assert_exact(tmp_path, build)
