import json

import pytest
import torch
from safetensors.torch import save_file

import torchkeep as tk
from tests.foreign.damage import refusals

DTYPES = (
    "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64 "
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
)


def write(path, header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(shape, first, last, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


@pytest.mark.parametrize("name", [name for name in DTYPES.split() if hasattr(torch, name)])
def test_every_dtype_keeps_its_bytes(tmp_path, name):
    data = (torch.arange(48, dtype=torch.uint8) % (2 if name == "bool" else 251)).view(3, 16)
    saved = data.view(getattr(torch, name))
    save_file({"a.b": saved}, tmp_path / "weights")
    read = tk.read(tmp_path / "weights")["a.b"]
    assert (read.dtype, read.shape) == (saved.dtype, saved.shape)
    assert torch.equal(read.view(torch.uint8), data)


def test_scalars_and_empty_tensors_are_read_and_metadata_is_no_entry(tmp_path):
    saved = {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    save_file(saved, tmp_path / "w.pt", metadata={"format": "pt"})
    torch.testing.assert_close(tk.read(tmp_path / "w.pt"), saved)


def test_a_header_length_that_looks_like_a_pickle(tmp_path):
    header = json.dumps({"a": entry([2], 0, 2)}).encode().ljust(0x0280)
    assert tk.read(write(tmp_path / "w", header, b"\1\2"))["a"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("header", "fact"),
    [
        ({"a": entry([4], 0, 4), "b": entry([2], 2, 4)}, "overlap"),
        ({"a": entry([2], 2, 4)}, "gap"),
        ({"a": entry([2], 0, 2)}, "follow its last"),
        ({"a": entry([1 << 40], 0, 1 << 40)}, "cut short"),
        ({"a": entry([5], 0, 4)}, "does not fit"),
        ({"a": entry([-2, -2], 0, 4)}, "does not describe"),
        ({"a": entry([0, 1 << 70], 0, 0)}, "does not describe"),
        ({"a": entry([4], 0, 4, "F3")}, "F3"),
        (b'{"a": 1, "a": 2}', "twice"),
        (b'{"a":' + b"[" * 100_000, "not valid"),
        (b'{"a":[' + b"[]," * 3_000_000 + b"1]}", "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_false_header_is_refused(tmp_path, header, fact):
    with pytest.raises(tk.TorchkeepError, match=rf"w\.safetensors .*{fact}"):
        tk.read(write(tmp_path / "w.safetensors", header, bytes(4)))


def test_corruption_raises_only_our_errors(tmp_path):
    save_file({"a": torch.ones(2, 3), "b": torch.arange(4)}, tmp_path / "w")
    assert refusals(tmp_path / "w") > 50
