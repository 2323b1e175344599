import gzip
import io
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save

import torchkeep as tk


def tar_of(name):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(name))
    return buffer.getvalue()


def zip_notes(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "notes")


def written(write, **options):
    buffer = io.BytesIO()
    write(buffer, **options)
    return buffer.getvalue()


OTHER = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "HTML page": b"\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "XML": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "JSON.*Invalid token": b'{"error": "Invalid token"}',
    "text.*Entry not found": b"Entry not found",
    "text.*Not Found": b"Not Found\n",
    "text.*Invalid username": b"Invalid username or password.",
    "gzip": gzip.compress(b"weights", mtime=0),
    "GGUF": b"GGUF\3\0\0\0" + bytes(40),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(40),
    "ONNX": b"\x08\x07\x12\x07pytorch\x1a\x052.1.0",
    "tar archive": tar_of("notes.txt"),
    "zip archive.*notes.txt": written(zip_notes),
    "not a checkpoint in any format": bytes(range(200, 256)),
}
SOUND = {
    "zip": written(lambda file: torch.save({"a": torch.ones(999)}, file)),
    "legacy": written(lambda file: torch.save({"a": torch.ones(999)}, file, _use_new_zipfile_serialization=False)),
    "safetensors": save({"a": torch.ones(999)}),
    "npz": written(np.savez, a=np.ones(999)),
    "npy": written(np.save, arr=np.ones(999)),
}


@pytest.mark.parametrize("fact", OTHER)
def test_a_file_that_is_no_checkpoint_is_named_for_what_it_is(tmp_path, fact):
    (tmp_path / "model.pt").write_bytes(OTHER[fact])
    with pytest.raises(tk.UnsupportedError, match=rf"model\.pt is .*{fact}"):
        tk.read(tmp_path / "model.pt")


@pytest.mark.parametrize(("data", "fact"), [(b"", "is empty"), (bytes(5000), "zeros")], ids=["empty", "zeros"])
def test_a_file_that_was_never_filled(tmp_path, data, fact):
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(tk.DamagedError, match=fact):
        tk.read(tmp_path / "model.pt")


@pytest.mark.parametrize("kind", SOUND)
@pytest.mark.parametrize("length", [3, 30, 2000, -1])
def test_half_a_download_is_called_cut_short(tmp_path, kind, length):
    (tmp_path / "model.pt").write_bytes(SOUND[kind][:length])
    with pytest.raises(tk.DamagedError, match="cut short"):
        tk.read(tmp_path / "model.pt")
