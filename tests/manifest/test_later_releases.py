"""A manifest from a later release has fields that this one does not know. No copy may lose them."""

import json

import pytest
import xxhash

import torchkeep as tk
from tests.runs import marked, save_steps
from torchkeep.manifest import manifest

LATER = {"replicas": [1, 2], "unknown": "a field may have any name"}


def fields_of(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_bytes())


@pytest.fixture
def later_run(run, monkeypatch):
    """A run whose step 1 has new fields, and requires a feature that the reader understands."""
    monkeypatch.setattr(manifest, "FEATURES", frozenset({"new feature"}))
    save_steps(run, [1])
    path = tk.find(run).path
    fields = fields_of(path) | LATER | {"requires": ["new feature"]}
    fields["entries"]["weights"]["codec"] = "none"
    del fields["checksum"]
    body = f",{json.dumps(fields, indent=2)[1:]}\n"
    (path / "manifest.json").write_text(f'{{\n  "checksum": "{xxhash.xxh3_64_hexdigest(body.encode())}"{body}')
    return run


def assert_carried(checkpoint):
    fields = fields_of(checkpoint)
    assert fields.items() >= LATER.items()
    assert fields["requires"] == ["new feature"]


def synced(run, copy):
    tk.sync(run, copy)


def mirrored(run, copy):
    with tk.Checkpointer(run, marked(), mirror=copy) as ckpt:
        ckpt.resume()


def fetched_from_the_mirror(run, copy):
    with tk.Checkpointer(copy, marked(), mirror=run) as ckpt:
        ckpt.resume()


def synced_alone(run, copy):
    tk.sync(tk.find(run), copy / tk.find(run).path.name)


@pytest.mark.parametrize("copy", [synced, synced_alone, mirrored, fetched_from_the_mirror])
def test_a_copy_has_the_same_manifest(later_run, tmp_path, copy):
    copy(later_run, tmp_path / "copy")
    original, copied = tk.find(later_run).path, tk.find(tmp_path / "copy").path
    assert_carried(copied)
    assert (copied / "manifest.json").read_bytes() == (original / "manifest.json").read_bytes()


def test_a_thinned_copy_keeps_them(later_run):
    save_steps(later_run, [2], keep=[tk.Every(1, entries=["weights"])])
    thinned = tk.find(later_run, 1)
    assert not thinned.complete
    assert_carried(thinned.path)
    assert fields_of(thinned.path)["entries"]["weights"]["codec"] == "none"


def test_a_converted_checkpoint_keeps_them(later_run, tmp_path):
    assert_carried(tk.convert(later_run, tmp_path / "converted"))


def test_the_next_checkpoint_of_the_run_does_not_inherit_them(later_run):
    save_steps(later_run, [2])
    fields = fields_of(tk.find(later_run).path)
    assert fields["requires"] == []
    assert fields.keys().isdisjoint(LATER)
