import os
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import assert_continues, contents, network, refusal, resume_elsewhere, save_once, train
from tests.sameness import assert_same


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls

    def get_extra_state(self):
        return {"calls": self.calls, "history": torch.arange(self.calls)}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class TensorExtra(Counting):
    def get_extra_state(self):
        return torch.ones(self.calls)

    def set_extra_state(self, state):
        self.calls = len(state)


class Versioned(nn.Linear):
    _version = 3

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        assert metadata.get("version") == 3
        super()._load_from_state_dict(state, prefix, metadata, *args)


def renamed_by_hooks():
    def store(module, state, prefix, metadata):
        state[prefix + "negated"] = -state.pop(prefix + "weight")

    def load(module, state, prefix, *args):
        state[prefix + "weight"] = -state.pop(prefix + "negated")

    layer = nn.Linear(4, 4)
    layer.register_state_dict_post_hook(store)
    layer.register_load_state_dict_pre_hook(load)
    return layer


def tied():
    model = network()
    model.fc.weight = model.body.weight
    return model


def transposed():
    layer = nn.Linear(4, 4)
    layer.weight = nn.Parameter(torch.randn(4, 4).t())
    return layer


def with_a_child_named_module():
    model = nn.Sequential()
    model.add_module("module", nn.Linear(4, 4))
    return model


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(4, momentum=None),
    "extra state": lambda: Counting(4, 4),
    "extra state that grows": lambda: TensorExtra(4, 4),
    "versioned": lambda: Versioned(4, 4),
    "hooks": renamed_by_hooks,
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "tied": tied,
    "transposed": transposed,
    "child named module": with_a_child_named_module,
}


def around(kind):
    model = nn.Sequential(nn.Linear(4, 4), LAYERS[kind]())
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


@pytest.mark.parametrize("kind", LAYERS)
def test_modules_load_as_load_state_dict_does(run, kind):
    assert_continues(run, partial(around, kind))
    assert set(tk.read(tk.find(run).path)["model"]) == set(around(kind)["model"].state_dict())


def lazy():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def resume_lazy(run):
    state = lazy()
    with tk.Checkpointer(run, state) as ckpt:
        ckpt.resume()
    return train(state)


def test_lazy_modules_take_their_shapes_from_the_checkpoint(run):
    state = lazy()
    with tk.Checkpointer(run, state) as ckpt:
        train(state)
        ckpt.save(1)
    assert in_new_process(resume_lazy, run) == train(state)


def resume_watched(run):
    model, calls = tied(), []
    model.fc.register_load_state_dict_pre_hook(lambda *args: calls.append("before"))
    model.register_load_state_dict_post_hook(lambda *args: calls.append("after"))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    held = [(id(p), p.data_ptr()) for p in model.parameters()]
    with tk.Checkpointer(run, {"model": model.eval()}) as ckpt:
        ckpt.resume()
    assert [(id(p), p.data_ptr()) for p in model.parameters()] == held
    assert model.fc.weight is model.body.weight
    assert not model.training
    return calls


def test_load_hooks_run_once_and_parameters_stay_the_same_tied_objects(run):
    save_once(run, {"model": tied()})
    assert in_new_process(resume_watched, run) == ["before", "after"]


def wrapped(wrapper):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = network()
    if "checkpointed" in wrapper:
        model.body = checkpoint_wrapper(model.body)
    if "inner" in wrapper:
        model.fc = torch.compile(model.fc, backend="eager")
    if "parallel" in wrapper:
        model = nn.DataParallel(model)
    if "ddp" in wrapper:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(model)
    if "compiled" in wrapper:
        model = torch.compile(model, backend="eager")
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def save_wrapped(run, wrapper):
    state = wrapped(wrapper)
    sum(p.square().sum() for p in state["model"].parameters()).backward()
    state["optimizer"].step()
    save_once(run, state)
    return contents(state["optimizer"])


@pytest.mark.parametrize("wrapper", ["ddp", "compiled parallel inner checkpointed"])
def test_wrappers_leave_no_trace_in_stored_names(run, wrapper):
    saved = in_new_process(save_wrapped, run, wrapper)
    stored = tk.read(tk.find(run).path)
    names = set(network().state_dict())
    assert set(stored["model"]) == names
    assert set(stored["optimizer"]["state"]) == {f"model.{name}" for name in names}
    assert_same(resume_elsewhere(run, partial(wrapped, "")).state["optimizer"], saved)


def test_a_plain_checkpoint_resumes_into_wrappers(run):
    saved = save_wrapped(run, "")
    outcome = resume_elsewhere(run, partial(wrapped, "compiled parallel inner checkpointed"))
    assert_same(outcome.state["optimizer"], saved)


class Ema:
    def __init__(self, model):
        self.shadow = [p.detach().clone() for p in model.parameters()]
        self.updates = 0
        self.replay = torch.empty(0, 2)
        self.unlisted = object()


def follow(state, ema):
    for _ in range(3):
        train(state, 1)
        ema.updates += 1
        ema.replay = torch.cat([ema.replay, torch.randn(1, 2)])
        for shadow, p in zip(ema.shadow, state["model"].parameters(), strict=True):
            shadow.lerp_(p.detach(), 1 / (1 + ema.updates))
    return ema.shadow, ema.updates, ema.replay


def follow_and_save(run, rounds):
    state = around("batch norm")
    ema = Ema(state["model"])
    with tk.Checkpointer(run, state | {"ema": tk.attributes(ema, "shadow", "updates", "replay")}) as ckpt:
        if ckpt.resume().path is None:
            follow(state, ema)
            ckpt.save(1)
    return [contents(follow(state, ema)) for _ in range(rounds)]


def test_plain_attributes_continue_and_may_grow(run):
    unbroken = follow_and_save(run, 2)
    assert_same(in_new_process(follow_and_save, run, 2), unbroken)


@pytest.mark.parametrize("names", [("updtes",), (3,)])
def test_attributes_that_do_not_exist_are_refused(run, names):
    with pytest.raises(tk.UsageError):
        save_once(run, {"ema": tk.attributes(Ema(network()), *names)})


class Lora(nn.Module):
    def __init__(self, base_seed):
        super().__init__()
        self.base = nn.Linear(4, 50_000, bias=False).requires_grad_(False)
        self.base.weight.normal_(generator=torch.Generator().manual_seed(base_seed))
        self.norm = nn.BatchNorm1d(4, affine=False)
        self.lora_a, self.lora_b = nn.Parameter(torch.randn(4, 2)), nn.Parameter(torch.randn(2, 1))

    def forward(self, x):
        return self.base(self.norm(x))[:, :4] + x @ self.lora_a @ self.lora_b


def finetune(run, patterns=(), base_seed=0, nudge=0.0):
    model = Lora(base_seed)
    model.base.weight[31_234, 1] += nudge
    state = {"model": model, "optimizer": torch.optim.Adam([model.lora_a, model.lora_b])}
    with tk.Checkpointer(run, state | {"model": tk.subset(model, *patterns)}) as ckpt:
        if ckpt.resume().path is None:
            train(state)
            ckpt.save(1)
    return train(state), contents(model)


@pytest.mark.parametrize("patterns", [(), ("lora_*", "norm")])
def test_a_subset_stores_only_the_adapter_and_continues_on_the_same_base(run, patterns):
    unbroken = finetune(run, patterns)
    path = tk.find(run).path
    assert set(tk.read(path)["model"]) == set(Lora(0).state_dict()) - {"base.weight"}
    assert sum(file.stat().st_size for file in path.iterdir()) < Lora(0).base.weight.nbytes / 4
    assert_same(in_new_process(finetune, run, patterns), unbroken)


@pytest.mark.parametrize("change", [{"base_seed": 1}, {"nudge": 0.001}])
def test_a_subset_refuses_another_base(run, change):
    finetune(run)
    with pytest.raises(tk.MismatchError, match="base"):
        in_new_process(finetune, run, **change)


def test_a_subset_pattern_that_matches_nothing_is_refused(run):
    with pytest.raises(tk.UsageError, match="lroa"):
        save_once(run, {"model": tk.subset(Lora(0), "lora_a", "lroa_*")})


def sized(n):
    return {"model": network(), "queue": torch.randn(n)}


def test_a_tensor_entry_of_another_shape_is_a_mismatch_and_is_not_broadcast(run):
    save_once(run, sized(1))
    assert "queue" in refusal(tk.MismatchError, run, partial(sized, 3))
