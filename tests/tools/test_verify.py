import subprocess
import sys

import pytest
import torch

import torchkeep as tk
from tests.cli.commands import torchkeep


def state():
    return {"model": {name: torch.full((64,), ord(name.upper()), dtype=torch.uint8) for name in "xyz"}}


def spoil(path, *letters):
    data = path.read_bytes()
    for letter in letters:
        data = data.replace(letter * 64, letter * 63 + b"!")
    path.write_bytes(data)


def damaged_tensors(path):
    shown = torchkeep("verify", path, "--json")
    assert shown.status == 1
    return [damage["tensor"] for one in shown.json["checkpoints"] for damage in one["damage"]]


@pytest.mark.parametrize("ours", [True, False])
def test_every_damaged_tensor_is_named(tmp_path, ours):
    path = tmp_path / "c"
    tk.save(path, state()) if ours else torch.save(state(), path)
    shown = torchkeep("verify", path)
    assert (shown.status, shown.out.split()[0]) == (0, "sound")
    spoil(next(path.glob("*.safetensors")) if ours else path, b"X", b"Z")
    assert [name.removeprefix("model.") for name in damaged_tensors(path)] == ["x", "z"]


def test_a_file_cut_short_names_what_was_lost(tmp_path):
    tk.save(tmp_path / "c", state())
    file = next((tmp_path / "c").glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-70])
    assert damaged_tensors(tmp_path / "c") == [None, "y", "z"]


def test_all_the_checkpoints_of_a_run_are_checked(tmp_path):
    with tk.Checkpointer(tmp_path, state(), keep=[tk.Last(3)]) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step)
    first, second, third = sorted(tmp_path.glob("step-*"))
    spoil(next(first.glob("*.safetensors")), b"Y")
    assert torchkeep("verify", f"{tmp_path}@3").status == 0
    assert torchkeep("verify", f"{tmp_path}@1").status == 1
    (second / "manifest.json").write_text("{}")
    shown = torchkeep("verify", tmp_path)
    assert shown.status == 1
    assert all(part in shown.out for part in ("2 of 3", "y does not match", "manifest.json is damaged"))
    next(third.glob("*.safetensors")).unlink()
    assert torchkeep("verify", f"{tmp_path}@3").status == 1


def test_a_format_without_checksums_is_not_called_sound(tmp_path):
    path = tmp_path / "old.pt"
    torch.save(state(), path, _use_new_zipfile_serialization=False)
    shown = torchkeep("verify", path)
    assert (shown.status, shown.out.split()[0]) == (0, "readable")
    assert "no checksums" in shown.out
    path.write_bytes(path.read_bytes()[:-10])
    assert damaged_tensors(path)


def test_a_torchkeep_checkpoint_is_verified_without_torch(tmp_path):
    tk.save(tmp_path / "c", state())
    code = "import sys; sys.modules['torch'] = None; from torchkeep.cli.app import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "verify", tmp_path / "c"], capture_output=True, text=True)
    assert (done.returncode, done.stdout[:5]) == (0, "sound"), done.stderr
