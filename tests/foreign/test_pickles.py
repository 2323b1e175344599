"""What the values in a pickle come back as, and that nothing it names is run."""

import argparse
import dataclasses
import datetime
import enum
import os
import pickle
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from torch.storage import _load_from_bytes

import torchkeep as tk
from tests.foreign.damage import refusals
from tests.sameness import assert_same

WRITERS = {
    "zip": lambda value, file, protocol: torch.save(value, file, pickle_protocol=protocol),
    "older": lambda value, file, protocol: torch.save(
        value, file, pickle_protocol=protocol, _use_new_zipfile_serialization=False
    ),
    "plain": lambda value, file, protocol: file.write_bytes(pickle.dumps(value, protocol)),
}

VALUES = {
    "numbers": [None, True, 0, -1, 70_000, 2**80, -0.0, float("inf"), float("nan"), 1 - 2j, Decimal("0.10")],
    "texts": ["", "naïve\n\\ ☃", b"", b"\0\xff\x80", bytearray(b"\xfe"), bytearray()],
    "sequences": [(), (1,), (1, 2, 3, 4), {1, 2}, frozenset("ab"), deque([1, 2], 5), deque(), range(1, 9, 2)],
    "slice": slice(1, None, 2),
    "dicts": [{(1, 2): 3, None: 4}, OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), defaultdict()],
    "times": [datetime.datetime(2020, 2, 29, 1, 2, 3, 4, datetime.timezone.utc), datetime.timedelta(1, 2, 3)],
    "days": [datetime.date(2020, 1, 2), datetime.time(3, 4)],
    "paths": [Path("runs/a"), PurePosixPath("/data"), PureWindowsPath("C:/data")],
    "namespaces": [argparse.Namespace(lr=0.1, scale=torch.ones(2)), types.SimpleNamespace(depth=3)],
    "torch": [torch.Size([2, 3]), torch.device("cuda", 3), torch.bfloat16, torch.sparse_coo, torch.arange(3.0)],
    "scalars": [np.float32(0.5), np.float64(0.1), np.int64(-3), np.bool_(True), np.str_("é"), np.str_("")],
    "dtypes": [np.dtype("f2"), np.dtype("U3"), np.datetime64("2020-01-02"), np.timedelta64(3, "ms")],
    "arrays": [
        np.arange(6.0).reshape(2, 3),
        np.asfortranarray(np.arange(6).reshape(2, 3)),
        np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
        np.arange(9)[::2],
        np.array(1.5),
        np.zeros((0, 3)),
        np.array(["a", "bcd"]),
        np.array([(1, [2.0, 3.0])], dtype=[("id", "i2"), ("at", "f4", (2,))]),
    ],
    "random": np.random.RandomState(0).get_state(),
}

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Config:
    width: int
    extra: object = None


class Slotted:
    __slots__ = ("size",)


class Options(dict):
    pass


class Layers(list):
    pass


class Mode(enum.Enum):
    FAST = "fast"


class Calls:
    """Unpickling it calls the function."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.fixture
def file(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture(params=[(writer, protocol) for writer in WRITERS for protocol in range(1, 6)], ids=str)
def through(request, file):
    """Saves a value in one container with one protocol, and reads it."""
    writer, protocol = request.param

    def save_and_read(value):
        WRITERS[writer](value, file, protocol)
        return tk.read(file)

    return save_and_read


def test_standard_and_numpy_values_come_back_as_they_were(through):
    assert_same(through(VALUES), VALUES)


def test_the_text_protocol_reads(file):
    file.write_bytes(pickle.dumps(VALUES, 0))
    assert_same(tk.read(file), VALUES)


def test_arrays_can_be_written_to_and_may_hold_objects(through):
    objects = np.empty(2, object)
    objects[0], objects[1] = {"w": torch.ones(2)}, "text"
    found = through({"objects": objects, "big-endian": np.arange(3, dtype=">i4")})
    assert_same(found["objects"].tolist(), objects.tolist())
    found["big-endian"] += 1
    assert found["big-endian"].tolist() == [1, 2, 3]


def test_any_other_object_is_a_record_of_its_class_and_contents(through):
    options = Options(lr=0.1)
    options.frozen = True
    found = through([Config(4, torch.ones(2)), Pair(1, 2), options, Layers([5]), Mode.FAST, Config])
    config, pair, options, layers, mode, kind = found
    assert {type(value) for value in found} == {tk.Record}
    assert config.class_name == kind.class_name == f"{__name__}.Config"
    assert_same(config.fields, {"width": 4, "extra": torch.ones(2)})
    assert config.width == 4
    assert (pair.class_name, pair.args) == (f"{__name__}.Pair", (1, 2))
    assert options.fields == {"lr": 0.1, "frozen": True}
    assert (layers.fields, layers.args) == ({"items": [5]}, ())
    assert mode.class_name == f"{__name__}.Mode"


def test_slots_are_fields(file):
    value = Slotted()
    value.size = 3
    torch.save(value, file)
    assert tk.read(file).fields == {"size": 3}


def test_an_object_that_refers_to_itself_is_cut_there(through):
    config = Config(4)
    config.extra = [config]
    (inner,) = through({"config": config})["config"].extra
    assert (inner.class_name, inner.fields) == (f"{__name__}.Config", {})


def test_objects_and_tensors_may_be_keys(file):
    weight = torch.ones(2)
    torch.save({"state": {weight: 1, Mode.FAST: 2, (weight, 0): 3}, "set": {weight}}, file)
    found = tk.read(file)
    tensor, mode, pair = found["state"]
    assert_same([tensor, pair, list(found["set"])], [weight, (weight, 0), [weight]])
    assert mode.class_name == f"{__name__}.Mode"


def test_no_function_that_a_file_names_is_called(through, file, tmp_path):
    marker = tmp_path / "marker"
    calls = [
        Calls(os.mkdir, (str(marker),)),
        Calls(exec, (f"open({str(marker)!r}, 'w').close()",)),
        Calls(Path.touch, (marker,)),
    ]
    found = through({"calls": calls, "model": {"weight": torch.ones(1, 1)}})
    assert found["calls"][0].args == (str(marker),)
    model = torch.nn.Linear(1, 1, bias=False)
    tk.load_weights(model, file)
    assert model.weight.item() == 1
    assert not marker.exists()
    pickle.loads(pickle.dumps(calls[0]))
    assert marker.exists(), "pickle itself would have made it"


def test_a_pickle_inside_a_pickle_is_not_run_either(file, tmp_path):
    marker = tmp_path / "marker"
    WRITERS["older"](Calls(os.mkdir, (str(marker),)), file, 2)
    torch.save(Calls(_load_from_bytes, (file.read_bytes(),)), file)
    with pytest.raises(tk.DamagedError):
        tk.read(file)
    assert not marker.exists()


def test_no_module_that_a_file_names_is_imported(file, tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    (tmp_path / "planted.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    # As a class, an instance, an old-style instance and a defaultdict's factory.
    thing = b"cplanted\nThing\n"
    file.write_bytes(b"\x80\x02(%b%b)\x81(iplanted\nThing\nccollections\ndefaultdict\n%b\x85Rl." % ((thing,) * 3))
    *records, counts = tk.read(file)
    assert [record.class_name for record in records] == ["planted.Thing"] * 3
    assert counts.default_factory is None
    assert not marker.exists()
    assert "planted" not in sys.modules


def test_python_2_strings_are_text_and_its_arrays_keep_their_bytes(file):
    def text(data):
        return b"U" + bytes([len(data)]) + data

    values = np.array([-1.5, 1e-3], "<f4")
    dtype = b"cnumpy\ndtype\n%bK\0K\1\x87R(K\3%bNNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb" % (text(b"f4"), text(b"<"))
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85%b\x87R" % text(b"b")
    array += b"(K\1K\2\x85%b\x89%btb" % (dtype, text(values.tobytes()))
    parts = [
        text("café".encode()),
        b"S'a\\nb'\n",
        b"L12L\n",
        b"c__builtin__\nset\n]K\1a\x85R",
        b"ccollections\nOrderedDict\n]](%bK\1ea\x85R" % text(b"a"),
        b"ccollections\ndefaultdict\nc__builtin__\nlong\n\x85R",
        b"c__builtin__\nbytearray\nX\2\0\0\0\xc3\xbf%b\x86R" % text(b"latin-1"),
        array,
    ]
    file.write_bytes(b"\x80\x02(" + b"".join(parts) + b"l.")
    assert_same(
        tk.read(file), ["café", "a\nb", 12, {1}, OrderedDict(a=1), defaultdict(int), bytearray(b"\xff"), values]
    )


def test_a_path_saved_on_windows_reads_anywhere(file):
    file.write_bytes(b"\x80\x02cpathlib\nWindowsPath\n(VC:/\nVdata\ntR.")
    assert tk.read(file) == PureWindowsPath("C:/data")


def test_a_file_from_joblib_is_not_called_damaged(file):
    file.write_bytes(b"\x80\x04cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}b\x02\xff\xff" + bytes(8) + b".")
    with pytest.raises(tk.UnsupportedError, match="written by joblib"):
        tk.read(file)


def test_values_nested_as_deep_as_allowed_read_and_deeper_ones_are_refused(file):
    file.write_bytes(b"\x80\x02" + b"]" * 200 + b"a" * 199 + b".")
    assert str(tk.read(file)) == "[" * 200 + "]" * 200
    file.write_bytes(b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".")
    with pytest.raises(tk.UnsupportedError, match="more than 200 deep"):
        tk.read(file)


def test_a_small_file_that_repeats_itself_into_a_huge_one_is_refused(file):
    value = [0]
    for _ in range(60):
        value = [value, value]
    torch.save(value, file)
    with pytest.raises(tk.UnsupportedError, match="repeats its contents"):
        tk.read(file)


def test_an_object_that_is_shared_many_times_is_read_once(file):
    value = Config(0)
    for _ in range(40):
        value = Config(1, [value, value])
    torch.save(value, file)
    left, right = tk.read(file).extra
    assert left is right


def test_a_corrupt_pickle_raises_only_our_errors(file):
    file.write_bytes(pickle.dumps([VALUES, Config(1, Pair(1, 2))], 4))
    assert refusals(file) > 30
