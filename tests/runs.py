"""Small training runs, and ways to save, resume, compare and damage them.

A `build` is a module-level function (or a partial of one) that returns a state. It draws its initial values from the
global generator, which differs in every process, so nothing can match by luck.
"""

import contextlib
import copy
import warnings
from collections import OrderedDict
from types import SimpleNamespace

import torch
from torch import nn

import torchkeep as tk
from tests.processes import in_new_process
from tests.sameness import assert_same, by_key


def network(outputs=4):
    return nn.Sequential(OrderedDict(body=nn.Linear(4, 4), drop=nn.Dropout(0.2), fc=nn.Linear(4, outputs)))


def training(outputs=4):
    model = network(outputs)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.01)}


def train(state, steps=3):
    losses = []
    for _ in range(steps):
        state["optimizer"].zero_grad()
        loss = state["model"](torch.randn(8, 4)).square().mean()
        loss.backward()
        state["optimizer"].step()
        losses.append(loss.item())
    return losses


def contents(value):
    """A copy of everything that a live state holds, taken without torchkeep."""
    if isinstance(value, torch.optim.Optimizer):
        return [
            by_key(group) | {"params": [contents((p, by_key(value.state.get(p, {})))) for p in group["params"]]}
            for group in value.param_groups
        ]
    if hasattr(value, "state_dict"):
        return contents(by_key(value.state_dict()))
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {key: contents(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(contents, value))
    return copy.deepcopy(value)


def save_once(directory, state, step=1, **options):
    with tk.Checkpointer(directory, state, **options) as ckpt:
        ckpt.save(step)
    return tk.find(directory).path


@contextlib.contextmanager
def collected_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tk.TorchkeepWarning)
        yield messages
    messages += [str(warning.message) for warning in caught if issubclass(warning.category, tk.TorchkeepWarning)]


def resume_elsewhere(directory, build, *source, then=None, warns=False, **options):
    """Resume in a new process. `then(state)` runs afterwards, and its result is `.result`."""
    outcome = in_new_process(_resume, directory, build, source, then, options)
    assert bool(outcome.warnings) == warns, outcome.warnings
    return outcome


def _resume(directory, build, source, then, options):
    state = build()
    before = contents(state)
    with collected_warnings() as messages, tk.Checkpointer(directory, state) as ckpt:
        resumed = ckpt.resume(*source, **options)
    kinds = ("loaded", "missing", "unexpected", "mismatched")
    return SimpleNamespace(
        **{name: getattr(resumed, name) for name in ("step", "epoch", "metrics", "path")},
        **{kind: set(getattr(resumed.report, kind, ())) for kind in kinds},
        report=str(resumed.report),
        warnings="\n".join(messages),
        before=before,
        result=then(state) if then else None,
        state=contents(state),
    )


def refusal(error, directory, build, *source, **options):
    """The message with which a resume in a new process fails, having changed nothing live."""
    return in_new_process(_refusal, error, directory, build, source, options)


def _refusal(error, directory, build, source, options):
    state = build()
    before = contents(state), torch.get_rng_state()
    try:
        with collected_warnings(), tk.Checkpointer(directory, state) as ckpt:
            ckpt.resume(*source, **options)
    except error as raised:
        assert_same((contents(state), torch.get_rng_state()), before, "the state after a refused resume")
        return str(raised)
    raise AssertionError(f"resume did not raise {error.__name__}")


def assert_continues(directory, build, advance=train, *, rebuild=None, **options):
    """A run that is saved after `advance` and resumed elsewhere goes on just as the unbroken one does."""
    state = build()
    advance(state)
    save_once(directory, state, **options)
    expected = advance(state)
    outcome = resume_elsewhere(directory, rebuild or build, then=advance)
    assert outcome.step == 1
    assert_same(outcome.result, expected, "what training returned")
    assert_same(by_key(outcome.state), by_key(contents(state)), "state")


def marked():
    """A state that tells which save it came from."""
    return {"weights": torch.full((1500,), -1.0), "notes": {"mark": None}}


def mark(state, value):
    state["weights"].fill_(value)
    state["notes"]["mark"] = value


def mark_of(state):
    assert state["weights"].eq(state["notes"]["mark"]).all(), "entries come from different saves"
    return state["notes"]["mark"]


def save_steps(directory, steps, *source, initial=None, **options):
    """Resume a marked run, save it at each step, and return the step that it resumed from."""
    state = marked()
    with tk.Checkpointer(directory, state, **options) as ckpt:
        start = ckpt.resume(*source, initial=initial).step
        for step in steps:
            mark(state, step)
            ckpt.save(step)
    return start


def resumed_mark(directory, *source, **options):
    outcome = resume_elsewhere(directory, marked, *source, **options)
    assert mark_of(outcome.state) == outcome.step
    return outcome.step


def steps_in(directory, **options):
    return [info.step for info in tk.checkpoints(directory, **options)]


def files_in(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def flip_bit(path, offset=-1):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
