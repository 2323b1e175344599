"""A load hook changes nothing in a load that is refused, and takes effect once in a load that is not."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchkeep as tk
from tests.ranks import on_ranks
from tests.runs import save_once


class Counting(nn.Linear):
    """Counts the calls of its hook in each kind of place where a module can keep something."""

    def __init__(self):
        super().__init__(2, 2)
        self.number = 0
        self.nested = {"calls": []}
        self.config = SimpleNamespace(calls=0)
        self.tensor = torch.zeros(())
        self.array = np.zeros(1)
        self.register_buffer("buffer", torch.zeros(()), persistent=False)

    def count(self, *args):
        self.number += 1
        self.nested["calls"].append(None)
        self.config.calls += 1
        self.tensor.add_(1)
        self.array += 1
        self.buffer.add_(1)

    def counts(self):
        tensors = [self.tensor.item(), self.array.item(), self.buffer.item()]
        return {self.number, len(self.nested["calls"]), self.config.calls, *tensors}


HOOKS = {
    "bound method": lambda layer: layer.count,
    "with the module": lambda layer: Counting.count,
    "partial": lambda layer: partial(Counting.count, layer),
    "closure": lambda layer: lambda *args: layer.count(),
}


def hooked(hook, when):
    model = nn.Sequential(Counting())
    getattr(model[0], f"register_load_state_dict_{when}_hook")(HOOKS[hook](model[0]))
    return model


def load_weights(run, model, saved, strict):
    tk.load_weights(model, saved.state_dict(), strict=strict)


def resume(run, model, saved, strict):
    save_once(run, {"model": saved})
    with tk.Checkpointer(run, {"model": model}) as ckpt:
        ckpt.resume(strict=strict)


def larger():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


@pytest.mark.filterwarnings("ignore:Only part of")
@pytest.mark.parametrize("load", [load_weights, resume])
@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_has_no_effect_in_a_refused_load_and_one_in_a_successful_load(run, hook, when, load):
    model, saved = hooked(hook, when), larger()
    weight = model[0].weight
    with pytest.raises(tk.MismatchError, match="unexpected"):
        load(run / "refused", model, saved, strict=True)
    assert model[0].counts() == {0}
    load(run / "loaded", model, saved, strict=False)
    assert model[0].counts() == {1}
    assert model[0].weight is weight
    assert torch.equal(weight, saved[0].weight)


def test_a_hook_that_holds_a_weight_itself_does_not_change_it_in_a_refused_load():
    model = nn.Sequential(nn.Linear(2, 2))
    weight, row, bias = model[0].weight, model[0].weight.detach()[0], model[0].bias
    before = weight.clone(), bias.clone()

    def hook(*args):
        row.zero_()
        weight.data.mul_(2)
        weight.requires_grad_(False)
        bias.data = torch.zeros_like(bias)

    model.register_load_state_dict_post_hook(hook)
    with pytest.raises(tk.MismatchError, match="unchanged"):
        tk.load_weights(model, larger().state_dict())
    assert torch.equal(weight, before[0])
    assert torch.equal(bias, before[1])
    assert weight.requires_grad


def test_a_hook_that_removes_itself_is_still_there_for_the_real_load():
    model, calls = nn.Sequential(nn.Linear(2, 2)), []

    def once(*args):
        calls.append(model[0].weight.clone())
        handle.remove()

    handle = model.register_load_state_dict_post_hook(once)
    saved = larger()
    tk.load_weights(model, saved.state_dict(), strict=False)
    assert len(calls) == 1
    assert torch.equal(calls[0], saved[0].weight)


def test_hooks_still_decide_which_names_fit():
    model = nn.Linear(2, 2)

    def rename(module, state, prefix, *args):
        state["weight"] = state.pop("kernel")

    model.register_load_state_dict_pre_hook(rename)
    model.register_load_state_dict_post_hook(lambda *args: setattr(model, "total", model.weight.sum().item()))
    model.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.clear())
    tk.load_weights(model, {"kernel": torch.eye(2)})
    assert model.total == 2


def train_after_refusal():
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(2, 2)), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    before = model(torch.ones(2))
    with pytest.raises(tk.MismatchError, match="unchanged"):
        tk.load_weights(model, larger().state_dict())
    after = model(torch.ones(2))
    assert torch.equal(after, before)
    after.sum().backward()
    optimizer.step()
    assert torch.allclose(model(torch.ones(2)), before - 3)


@pytest.mark.slow
def test_a_sharded_model_trains_on_after_a_refused_load():
    on_ranks(2, train_after_refusal)
