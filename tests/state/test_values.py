import dataclasses
import enum
import json
import math
import pickle
import random
import re
import sys
import threading
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import assert_continues, network, resume_elsewhere, save_once, steps_in, train, training
from tests.sameness import assert_same


class Phase(enum.Enum):
    WARM = "warm"
    MAIN = (1, 2)


class Level(enum.IntEnum):
    LOW = 1


class Mode(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Progress:
    phase: Phase
    seen: list
    total: int = dataclasses.field(default=0, init=False)


@dataclasses.dataclass(frozen=True)
class Frozen:
    rate: float


Point = namedtuple("Point", "x y")


def values():
    progress = Progress(Phase.MAIN, [Frozen(0.5), torch.arange(3)])
    progress.total = 7
    return {
        "keys": {1: "int", "1": "str", (1, "a"): "tuple", None: 0, 2.5: 0, False: 0, b"k": 0, Phase.WARM: 0},
        "keys like paths": {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}, 0: torch.ones(2), "0": torch.zeros(2)},
        "keys like tags": {"$type": "tuple", "$": 1, "__metadata__": torch.ones(1), "": torch.ones(2), "type": []},
        "sequences": [(), [], {}, (1, [2, (3,)]), Point(1, 2.0), torch.Size([2, 3])],
        "sets": [set(), {1, "a", (2, 3)}, frozenset({b"x"})],
        "bytes": [b"", bytes(range(256)), bytearray(b"ab")],
        "text": ["", "nan", "naïve 雪 🙂", '\x00\n"\\', "\udc80"],
        "floats": [math.inf, -math.inf, math.nan, -0.0, 1.0, 5e-324, 0.1 + 0.2, complex(1, -math.inf)],
        "ints": [True, 0, 2**53 + 1, -(2**200), 10**5000],
        "paths": [Path("a b/c"), PurePosixPath("/x")],
        "numpy scalars": [np.float32(0.1), np.float64("nan"), np.uint64(2**64 - 1), np.bool_(True), np.str_("a")],
        "numpy arrays": [
            *(np.arange(6).reshape(2, 3).T, np.arange(5.0)[::-1], np.array(1.5), np.empty((0, 3), np.float16)),
            *(np.arange(3, dtype=">i4"), np.array([True]), np.array(["ab", "c"]), np.array([1j]), np.uint16([9])),
            np.array(["2020-01-01"], "datetime64[D]"),
            np.broadcast_to(np.float32(2), (2, 2)),
        ],
        "namespace": Namespace(lr=0.1, inner=Namespace(layers=(1, 2))),
        "dataclasses": progress,
        "enums": [Phase.MAIN, Level.LOW, Mode.READ | Mode.WRITE],
        "deques": [deque([1, 2], maxlen=2), deque([torch.ones(1)])],
        "mappings": [defaultdict(list, a=[1]), defaultdict(int), OrderedDict(b=1, a=2), Counter({3: 2})],
        "torch": [torch.bfloat16, torch.device("cpu")],
    }


def other_keys():
    return {"extra": {"stale": 1, "keys": {"old": 2}}}


@pytest.fixture(scope="module")
def restored(tmp_path_factory):
    run = tmp_path_factory.mktemp("values")
    save_once(run, {"extra": values()})
    # Older protocols would change an array's byte order on the way back from the other process.
    outcome = resume_elsewhere(run, other_keys, then=partial(pickle.dumps, protocol=5))
    return run, pickle.loads(outcome.result)["extra"]


@pytest.mark.parametrize("kind", values())
def test_values_come_back_with_their_types(restored, kind):
    assert_same(restored[1][kind], values()[kind])


def test_a_dicts_contents_are_replaced_whatever_keys_it_had(restored):
    assert list(restored[1]) == list(values())


def test_values_are_stored_as_strict_json_and_tensors_only(restored):
    files = list(tk.find(restored[0]).path.iterdir())
    assert {file.suffix for file in files} == {".json", ".safetensors"}
    for file in files:
        if file.suffix == ".json":
            json.loads(file.read_text("utf-8"), parse_constant=pytest.fail)


def circular():
    items = []
    items.append(items)
    return items


UNSTORABLE = {
    "lambda": lambda: lambda: 0,
    "lock": threading.Lock,
    "object": object,
    "iterator": lambda: iter([1]),
    "meta tensor": lambda: torch.empty(2, device="meta"),
    "object array": lambda: np.array([object()]),
    "lambda factory": lambda: defaultdict(lambda: 1),
    "object key": lambda: {object(): 1},
    "cycle": circular,
}


@pytest.mark.parametrize("kind", UNSTORABLE)
def test_what_could_not_be_restored_fails_the_first_save_with_its_key_path(run, kind):
    with pytest.raises(tk.UnsupportedError, match=re.escape("extra.fn")):
        save_once(run, {"model": network(), "extra": {"fine": 1, "fn": UNSTORABLE[kind]()}})
    assert steps_in(run) == []


@pytest.mark.parametrize("background", [True, False])
def test_an_open_file_is_refused_by_the_save_itself_and_a_later_save_works(run, background):
    extra = {"files": []}
    with open(__file__) as file, tk.Checkpointer(run, {"extra": extra}, background=background) as ckpt:
        extra["files"].append(file)
        with pytest.raises(tk.UnsupportedError, match=re.escape("extra.files[0]")):
            ckpt.save(1)
        extra["files"].clear()
        ckpt.save(2)
    assert steps_in(run) == [2]


@pytest.mark.parametrize("value", [0.3, 7, True, "text", np.float32(1), (1, 2)], ids=repr)
def test_a_bare_value_is_refused_pointing_to_a_dict(run, value):
    with pytest.raises(tk.UnsupportedError, match=r"(?s)best.*dict"):
        save_once(run, {"model": network(), "best": value})


@pytest.mark.parametrize("state", [{}, {"scaler": None}, {"model": nn.Linear(2, 2, device="meta")}], ids=list)
def test_a_state_without_values_is_refused(run, state):
    with pytest.raises(tk.UnsupportedError):
        save_once(run, state)
    assert steps_in(run) == []


def with_none():
    return training() | {"scaler": None}


def test_libraries_whose_import_the_script_has_blocked_are_taken_as_absent(run, monkeypatch):
    for name in ("bitsandbytes", "torchmetrics", "omegaconf"):
        monkeypatch.setitem(sys.modules, name, None)
    saved, resumed = network(), network()
    save_once(run, {"model": saved})
    with tk.Checkpointer(run, {"model": resumed}) as ckpt:
        ckpt.resume()
    assert_same(resumed.state_dict(), saved.state_dict())


def test_none_is_ignored(run):
    assert_continues(run, with_none)
    assert set(tk.read(tk.find(run).path)) == {"model", "optimizer", "rng"}


def save_with_a_class_from(folder, run):
    sys.path.insert(0, str(folder))
    import elsewhere

    save_once(run, {"extra": {"config": elsewhere.Config(3)}})


def resume_beside(folder, run):
    sys.path.insert(0, str(folder))
    with tk.Checkpointer(run, {"extra": {}}) as ckpt, pytest.raises(tk.TorchkeepError, match="Config"):
        ckpt.resume()
    tk.read(tk.find(run).path)
    return "elsewhere" in sys.modules


def test_a_module_that_a_file_names_is_never_imported(tmp_path, run):
    (tmp_path / "elsewhere.py").write_text("import dataclasses\n@dataclasses.dataclass\nclass Config:\n    n: int\n")
    in_new_process(save_with_a_class_from, tmp_path, run)
    assert in_new_process(resume_beside, tmp_path, run) is False


def with_a_local_class(n=0):
    @dataclasses.dataclass
    class Local:
        n: int

    return {"extra": {"config": Local(n)}}


def resume_local_class(run):
    state = with_a_local_class()
    live = type(state["extra"]["config"])
    with tk.Checkpointer(run, state) as ckpt:
        ckpt.resume()
    return state["extra"]["config"] == live(3)


def test_a_local_dataclass_is_rebuilt_from_the_live_objects_class(run):
    save_once(run, with_a_local_class(3))
    assert in_new_process(resume_local_class, run)


def generators():
    return {
        "torch": torch.Generator().manual_seed(random.getrandbits(60)),
        "pcg": np.random.default_rng(),
        "twister": np.random.Generator(np.random.MT19937()),
        "legacy": np.random.RandomState(),
        "python": random.Random(),
    }


def draw(made):
    """An odd number of normal draws, so that the generators which make two at a time hold one back."""
    return [
        *(random.gauss(0, 1), np.random.standard_normal(), torch.randn(()).item(), made["python"].gauss(0, 1)),
        *(made[name].standard_normal() for name in ("pcg", "twister", "legacy")),
        torch.randn((), generator=made["torch"]).item(),
    ]


def nest(made, nested):
    return {"extra": {"deep": dict(made)}} if nested else dict(made)


def resume_and_draw(run, nested):
    made = generators()
    with tk.Checkpointer(run, nest(made, nested)) as ckpt:
        ckpt.resume()
    return draw(made)


@pytest.mark.parametrize("nested", [False, True])
def test_global_and_own_generators_continue_in_place(run, nested):
    made = generators()
    draw(made)
    save_once(run, nest(made, nested))
    assert in_new_process(resume_and_draw, run, nested) == draw(made)


def resume_nested_and_train(run):
    state = training()
    with tk.Checkpointer(run, {"agent": {"nets": [{"actor": state["model"]}], 0: (state["optimizer"],)}}) as ckpt:
        ckpt.resume()
    return train(state)


def test_modules_and_optimizers_deep_in_a_dict_are_restored_in_place(run):
    state = training()
    train(state)
    save_once(run, {"agent": {"nets": [{"actor": state["model"]}], 0: (state["optimizer"],)}})
    assert in_new_process(resume_nested_and_train, run) == train(state)
