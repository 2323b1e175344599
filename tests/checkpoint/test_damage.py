import os

import pytest
import torch
import xxhash

import torchkeep as tk
from tests.runs import (
    collected_warnings,
    files_in,
    flip_bit,
    mark_of,
    marked,
    network,
    refusal,
    resume_elsewhere,
    resumed_mark,
    save_once,
    save_steps,
    steps_in,
)

HARMS = {
    "first bit": lambda path: flip_bit(path, 0),
    "header bit": lambda path: flip_bit(path, 20),
    "last bit": flip_bit,
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "grown": lambda path: path.write_bytes(path.read_bytes() + b" "),
    "empty": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        *(("weights.safetensors", harm) for harm in HARMS),
        *(("notes.index.json", harm) for harm in ("header bit", "cut short", "missing")),
        *(("manifest.json", harm) for harm in ("first bit", "last bit", "cut short", "empty", "zeroed")),
        ("rng.index.json", "header bit"),
    ],
)
def test_a_damaged_checkpoint_is_named_skipped_and_left_in_place(run, file, harm):
    save_steps(run, [1, 2])
    path = tk.find(run).path
    HARMS[harm](path / file)
    before = files_in(run)
    outcome = resume_elsewhere(run, marked, warns=True)
    assert outcome.step == mark_of(outcome.state) == 1
    assert "damaged" in outcome.warnings
    assert path.name in outcome.warnings
    assert file in outcome.warnings
    assert files_in(run) == before
    with pytest.raises(tk.DamagedError, match=file):
        tk.read(path)


def test_every_byte_of_every_file_is_checked(tmp_path):
    tk.save(tmp_path, {"extra": {"a": torch.arange(3), "b": torch.ones(3, dtype=torch.uint8), "n": 1}})
    for file in tmp_path.iterdir():
        size = file.stat().st_size
        for offset in {*range(0, size, 1 + size // 400), *range(max(0, size - 40), size)}:
            flip_bit(file, offset)
            with pytest.raises(tk.DamagedError):
                tk.read(tmp_path)
            flip_bit(file, offset)


def large():
    return {"first": network(), "model": torch.nn.Embedding(2600, 1000), "last": network()}


@pytest.mark.parametrize("offset", [5 << 20, -1])
def test_damage_deep_in_a_tensor_is_found_before_anything_live_changes(run, offset):
    flip_bit(save_once(run, large()) / "model.safetensors", offset)
    assert "weight" in refusal(tk.DamagedError, run, large)


def test_a_file_from_another_checkpoint_is_damage(run):
    save_steps(run, [1, 2])
    old, new = (info.path / "weights.safetensors" for info in tk.checkpoints(run))
    new.write_bytes(old.read_bytes())
    assert resumed_mark(run, warns=True) == 1


def test_resume_falls_back_past_several_damaged_checkpoints(run):
    save_steps(run, [1, 2, 3, 4])
    paths = [info.path for info in tk.checkpoints(run)]
    flip_bit(paths[3] / "weights.safetensors")
    HARMS["empty"](paths[2] / "manifest.json")
    assert resumed_mark(run, warns=True) == 2


@pytest.mark.parametrize(
    ("file", "harm"),
    [("weights.safetensors", "last bit"), ("weights.safetensors", "missing"), ("manifest.json", "empty")],
)
def test_a_run_with_only_damaged_checkpoints_never_starts_afresh(tmp_path, run, file, harm):
    save_steps(run, [1, 2])
    for info in tk.checkpoints(run):
        HARMS[harm](info.path / file)
    assert str(run) in refusal(tk.DamagedError, run, marked)
    refusal(tk.DamagedError, run, marked, initial=save_once(tmp_path / "other", marked()))


def test_a_damaged_checkpoint_that_was_asked_for_is_not_swapped_for_another(run):
    save_steps(run, [1, 2])
    path = tk.find(run).path
    flip_bit(path / "weights.safetensors")
    refusal(tk.DamagedError, run, marked, 2)
    refusal(tk.DamagedError, run, marked, path)


@pytest.mark.parametrize(("file", "harm"), [("manifest.json", "last bit"), ("weights.safetensors", "cut short")])
def test_a_listing_warns_of_damage_that_shows_without_reading_tensors(run, file, harm):
    save_steps(run, [1, 2])
    HARMS[harm](tk.find(run).path / file)
    with pytest.warns(tk.TorchkeepWarning, match="damaged"):
        assert steps_in(run) == [1]
    with pytest.warns(tk.TorchkeepWarning, match="damaged"):
        assert tk.find(run).step == 1


def test_a_listing_reads_no_tensor(run):
    save_steps(run, [1])
    flip_bit(tk.find(run).path / "weights.safetensors")
    assert steps_in(run) == [1]


@pytest.mark.parametrize(
    ("file", "harm"),
    [("weights.safetensors", "last bit"), ("weights.safetensors", "cut short"), ("manifest.json", "empty")],
)
@pytest.mark.parametrize("next_step", [15, 20, 30])
def test_retention_never_trades_a_good_checkpoint_for_a_damaged_one(run, file, harm, next_step):
    save_steps(run, [10, 20])
    good, bad = (info.path for info in tk.checkpoints(run))
    HARMS[harm](bad / file)
    damaged = files_in(bad)
    with collected_warnings():
        assert save_steps(run, [next_step], keep=[tk.Last(2)]) == 10
        newest = tk.find(run).path
    assert mark_of(tk.read(newest)) == next_step
    assert mark_of(tk.read(good)) == 10
    assert files_in(bad) == damaged


@pytest.mark.parametrize(
    ("old", "new"), [(b'"version": 1', b'"version": 2'), (b'"requires": []', b'"requires": ["time-travel"]')]
)
def test_a_newer_format_raises_and_is_not_skipped(run, old, new):
    save_steps(run, [1, 2])
    manifest = tk.find(run).path / "manifest.json"
    body = manifest.read_bytes()[34:]
    assert old in body
    body = body.replace(old, new)
    manifest.write_bytes(b'{\n  "checksum": "%s"' % xxhash.xxh3_64_hexdigest(body).encode() + body)
    assert manifest.parent.name in refusal(tk.UnsupportedError, run, marked)
    with pytest.raises(tk.UnsupportedError):
        tk.read(manifest.parent)


@pytest.mark.parametrize("file", ["manifest.json", "weights.safetensors"])
def test_a_file_that_the_system_cannot_open_raises_and_is_not_skipped(run, file):
    save_steps(run, [1, 2])
    path = tk.find(run).path / file
    path.unlink()
    path.symlink_to(path.name)  # A loop: unlike a lack of permission, it stops root too.
    assert str(path.parent) in refusal(tk.StorageError, run, marked)
