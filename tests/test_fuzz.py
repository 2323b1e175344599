"""Files that are mutated, past a limit, or name something outside their checkpoint."""

import json
import shutil
import struct
import zipfile
from collections import Counter, UserDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import torchkeep as tk
from tests import fuzzing
from tests.runs import save_once
from tests.sameness import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*Sparse:UserWarning")]


def test_a_mutated_file_gives_the_right_value_or_our_own_error(tmp_path):
    for name, target in fuzzing.targets(tmp_path).items():
        outcomes = Counter(target.attempt(seed) for seed in range(1500 if name == "index, resealed" else 400))
        assert outcomes["refused"], name
        assert target.checked or outcomes["read"], f"no mutation of {name} got past its checksum"


def test_no_flipped_bit_in_a_zip_directory_renames_or_drops_an_array(tmp_path):
    file, arrays = tmp_path / "a.npz", {"a": np.arange(2), "b": np.ones(1)}
    np.savez(file, **arrays)
    sound = file.read_bytes()
    for bit in range(8 * sound.index(b"PK\1\2"), 8 * len(sound)):
        with file.open("r+b") as opened:
            opened.write(sound[: bit // 8] + bytes([sound[bit // 8] ^ 1 << bit % 8]) + sound[bit // 8 + 1 :])
        try:
            value = tk.read(file)
        except tk.TorchkeepError:
            continue
        assert_same(value, arrays)


def test_a_zip_whose_last_record_is_zeroed_is_not_an_empty_one(tmp_path):
    file = tmp_path / "a.npz"
    np.savez(file, a=np.arange(2))
    file.write_bytes(file.read_bytes()[:-18] + bytes(18))
    with pytest.raises(tk.DamagedError, match="zip directory is broken"):
        tk.read(file)


@pytest.fixture
def saved(run):
    return Path(save_once(run, {"values": {"weight": torch.arange(16.0).view(4, 4)}}))


def fields_of(saved):
    return json.loads((saved / "values.index.json").read_bytes())


def put_index(saved, index):
    index = index if isinstance(index, bytes) else json.dumps(index).encode()
    (saved / "values.index.json").write_bytes(index)
    (saved / "manifest.json").write_bytes(fuzzing.vouching_for((saved / "manifest.json").read_bytes(), "values", index))


def change_manifest(saved, old, new):
    text = fuzzing.unsealed((saved / "manifest.json").read_bytes())
    assert old.encode() in text
    (saved / "manifest.json").write_bytes(fuzzing.sealed_manifest(text.replace(old.encode(), new.encode())))


def grow(path, size):
    with path.open("r+b") as file:
        file.truncate(size)


@pytest.mark.parametrize(("name", "limit"), [("manifest.json", 64 << 20), ("values.index.json", 1 << 30)])
def test_a_manifest_or_index_past_its_size_is_refused(saved, name, limit):
    grow(saved / name, limit + 1)
    with pytest.raises(tk.DamagedError, match=f"{name} is damaged: it is far too large"):
        tk.read(saved)


def test_a_manifest_of_too_many_lists_is_refused(saved):
    change_manifest(saved, '"config": null', f'"config": [{"[]," * 3_000_000}0]')
    with pytest.raises(tk.DamagedError, match="over 3,000,000 lists"):
        tk.read(saved)


def test_an_index_of_too_many_lists_is_refused(saved):
    put_index(saved, b"[" * 50_000_001)
    with pytest.raises(tk.DamagedError, match="over 50,000,000 lists"):
        tk.read(saved)


@pytest.mark.parametrize(
    ("state", "config"), [({"values": ["[" * 50_000_001]}, None), ({"values": []}, {"text": "[" * 3_000_001})]
)
def test_what_could_not_be_read_back_is_not_saved(run, state, config):
    with pytest.raises(tk.UnsupportedError, match="lists and objects"):
        save_once(run, state, config=config)
    assert tk.checkpoints(run) == []


@pytest.mark.parametrize(("kind", "depth"), [(dict, 98), (UserDict, 49)])
def test_the_deepest_state_that_can_be_saved_can_be_read(run, kind, depth):
    value = 0
    for _ in range(depth):
        value = kind({1: value})
    assert tk.read(save_once(run, {"values": [value]}))["values"] == [value]


@pytest.mark.parametrize("depth", [421, 100_000])
def test_an_index_nested_too_deep_is_refused(saved, depth):
    put_index(saved, json.dumps(fields_of(saved) | {"value": "?"}).replace('"?"', "[" * depth + "]" * depth).encode())
    with pytest.raises(tk.DamagedError, match="nested over 420 deep" if depth == 421 else "not a valid index"):
        tk.read(saved)


def test_a_manifest_nested_too_deep_is_refused(saved):
    change_manifest(saved, '"config": null', f'"config": {"[" * 100_000}{"]" * 100_000}')
    with pytest.raises(tk.DamagedError, match="not a valid manifest"):
        tk.read(saved)


@pytest.mark.parametrize(
    "value",
    [
        {"$": "tuple", "items": {"$": "range", "text": f"0 {1 << 40} 1"}},
        {"$": "array", "shape": [-1], "dtype": "V0", "bytes": ""},
        {"$": "array", "shape": [1] * 70 + [16], "dtype": "<f4", "data": {"$": "tensor", "name": "?"}},
        {"$": "dict", "items": [[{"$": "object", "class": "a:B", "state": {}}, []]]},
        {"$": "set", "items": [{"$": "object", "class": "a:B", "state": {}}]},
        {"$": "instance", "kind": "namedtuple", "class": "tests.fuzzing:Pair", "contents": "text"},
        {"$": "instance", "kind": "unheard of", "class": "a:B", "contents": {}},
    ],
)
def test_a_value_that_no_save_could_have_written_is_damage(saved, value):
    index = fields_of(saved)
    [name] = index["tensors"]
    put_index(saved, index | {"value": json.loads(json.dumps(value).replace("?", name))})
    with pytest.raises(tk.DamagedError):
        tk.read(saved)


def test_chunks_cannot_repeat_a_few_bytes_into_a_large_tensor(saved):
    index = fields_of(saved)
    [record] = index["tensors"].values()
    [[file, start, _, shape, hashes]] = record[2]
    record[1:] = [4000, 4], [[file, start, [row, 0], shape, hashes] for row in range(0, 4000, 4)]
    put_index(saved, index)
    with pytest.raises(tk.DamagedError, match="larger than its files"):
        tk.read(saved)


@pytest.mark.parametrize(("shape", "offset"), [([8, 4], [2, 0]), ([4, 8], [0, 2])])
def test_chunks_that_overlap_and_so_leave_a_hole_are_damage(saved, shape, offset):
    index = fields_of(saved)
    [record] = index["tensors"].values()
    [chunk] = record[2]
    record[1:] = shape, [chunk, [*chunk[:2], offset, *chunk[3:]]]
    put_index(saved, index)
    with pytest.raises(tk.DamagedError, match="do not cover"):
        tk.read(saved)


def test_chunks_that_lie_side_by_side_are_not_taken_to_overlap(saved):
    index, weight = fields_of(saved), tk.read(saved)["values"]["weight"]
    [record] = index["tensors"].values()
    [chunk] = record[2]
    record[1:] = [8, 8], [[*chunk[:2], offset, *chunk[3:]] for offset in ([4, 0], [0, 4], [0, 0], [4, 4])]
    put_index(saved, index)
    assert_same(tk.read(saved)["values"]["weight"], weight.repeat(2, 2))


def test_no_memory_is_given_to_a_size_that_is_only_claimed(saved):
    index, size = fields_of(saved), (saved / "values.safetensors").stat().st_size
    [record] = index["tensors"].values()
    record[1] = record[2][0][3] = [1 << 25, 1 << 25]
    change_manifest(saved, f'"values.safetensors": {size}', f'"values.safetensors": {1 << 60}')
    put_index(saved, index)
    with pytest.raises(tk.DamagedError, match="bytes instead of"):
        tk.read(saved)


@pytest.mark.parametrize(
    ("header", "size", "fact"),
    [
        (b"{", 100_000_001, "over the limit of 100,000,000"),
        (b'{"a":[' + b"[]," * 3_000_000 + b"0]}", 0, "over 3,000,000 lists"),
        (b'{"a":' + b"[" * 101 + b"]" * 101 + b"}", 0, "nested over 100 deep"),
    ],
    ids=["size", "count", "nesting"],
)
def test_a_safetensors_header_past_a_limit_is_refused(tmp_path, header, size, fact):
    file, size = tmp_path / "a.safetensors", size or len(header)
    file.write_bytes(struct.pack("<Q", size) + header)
    grow(file, 8 + size)
    with pytest.raises(tk.UnsupportedError, match=fact):
        tk.read(file)


def test_an_array_header_past_its_size_is_refused(tmp_path):
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\2\0" + struct.pack("<I", 65_537) + b" " * 65_537)
    with pytest.raises(tk.UnsupportedError, match="up to 65,536"):
        tk.read(tmp_path / "a.npy")


def test_a_pickle_that_inflates_past_the_limit_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + b"N0" * 2_000_000 + b"N.")
    with pytest.raises(tk.UnsupportedError, match="inflates to"):
        tk.read(tmp_path / "a.pt")


def test_an_array_of_objects_that_inflates_past_the_limit_is_refused(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", objects=np.array(["a" * 4_000_000, None]))
    with pytest.raises(tk.UnsupportedError, match="inflates to"):
        tk.read(tmp_path / "a.npz")


WAYS_OUT = ["../{name}", "{parent}/{name}", "inner/../../{name}", "..\\{name}", "file://{parent}/{name}"]


@pytest.mark.parametrize("way", WAYS_OUT)
@pytest.mark.parametrize(
    ("name", "in_manifest"), [("values.index.json", True), ("values.safetensors", True), ("values.safetensors", False)]
)
def test_a_name_cannot_lead_outside_its_checkpoint(saved, way, name, in_manifest):
    """The file outside is a sound copy, so a reader that followed the name would succeed."""
    (saved / "inner").mkdir()
    outside = way.format(name=name, parent=saved.parent)
    index = fields_of(saved)
    if name.endswith(".safetensors"):
        index["headers"][0][0] = outside
    put_index(saved, index)
    shutil.copy(saved / name, saved.parent)
    if in_manifest:
        change_manifest(saved, json.dumps(name), json.dumps(outside))
    with pytest.raises(tk.DamagedError, match="not one of the checkpoint's" if in_manifest else "manifest does not"):
        tk.read(saved)


@pytest.mark.parametrize("way", WAYS_OUT)
def test_a_shard_index_given_by_name_cannot_lead_outside_its_folder(tmp_path, way):
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / "a.safetensors")
    index = tmp_path / "model" / "model.safetensors.index.json"
    (index.parent / "inner").mkdir(parents=True)
    index.write_text(json.dumps({"weight_map": {"weight": way.format(name="a.safetensors", parent=tmp_path)}}))
    with pytest.raises(tk.DamagedError, match="not a path inside"):
        tk.read(index)
