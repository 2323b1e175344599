import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

import torchkeep as tk
from tests.foreign.damage import refusals

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
WHOLE = torch.arange(30.0).view(5, 6)


def save_in_quarters(folder, change=lambda chunks: None):
    """Save four tensors, then describe them as the chunks of one, as four ranks would."""
    corners = [(0, 0), (0, 3), (3, 0), (3, 3)]
    dcp.save({f"{r}{c}": WHOLE[r : r + 3, c : c + 3] for r, c in corners}, checkpoint_id=folder)
    metadata = dcp.FileSystemReader(folder).read_metadata()
    entries, whole = metadata.state_dict_metadata, metadata.state_dict_metadata["00"]
    whole.chunks = [ChunkStorageMetadata(torch.Size((r, c)), entries[f"{r}{c}"].size) for r, c in corners]
    whole.size = WHOLE.shape
    change(whole.chunks)
    metadata.state_dict_metadata, metadata.planner_data = {"weight": whole}, None
    metadata.storage_data = {
        MetadataIndex("weight", [int(digit) for digit in index.fqn]): place
        for index, place in metadata.storage_data.items()
    }
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_the_state_is_nested_as_it_was_saved(tmp_path):
    tensors = {
        "model": {"a.weight": WHOLE.bfloat16(), "turned": WHOLE.T, "empty": torch.zeros(0, 2)},
        "list": [torch.tensor(1), {"x": torch.ones(2)}],
    }
    plain = {"groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["a.weight"]}], "step": 7, "none": None}
    dcp.save(tensors | plain, checkpoint_id=tmp_path, storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=2))
    read = tk.read(tmp_path)
    assert {key: read.pop(key) for key in plain} == plain
    torch.testing.assert_close(read, tensors)


def test_chunks_are_joined(tmp_path):
    save_in_quarters(tmp_path)
    theirs = {"weight": torch.empty(5, 6)}
    dcp.load(theirs, checkpoint_id=tmp_path)
    assert torch.equal(theirs["weight"], WHOLE)
    assert torch.equal(tk.read(tmp_path)["weight"], WHOLE)


@pytest.mark.parametrize("change", [list.pop, lambda chunks: setattr(chunks[0], "sizes", torch.Size((3, 4)))])
def test_chunks_that_leave_a_hole_or_overlap_are_damage(tmp_path, change):
    save_in_quarters(tmp_path, change)
    with pytest.raises(tk.DamagedError, match="chunks of weight"):
        tk.read(tmp_path)


def test_loading_weights_does_not_read_the_optimizer(tmp_path):
    saved, model, moment = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.full((64,), 7, dtype=torch.uint8)
    dcp.save({"model": saved.state_dict(), "optimizer": {"moment": moment}}, checkpoint_id=tmp_path)
    data = tmp_path / "__0_0.distcp"
    data.write_bytes(data.read_bytes().replace(b"\7" * 64, bytes(64)))
    tk.load_weights(model, tmp_path)
    assert torch.equal(model.weight, saved.weight)
    with pytest.raises(tk.DamagedError):
        tk.read(tmp_path)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_missing_file_is_named(tmp_path, name):
    dcp.save({"a": WHOLE}, checkpoint_id=tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(tk.DamagedError, match=name):
        tk.read(tmp_path)


def test_metadata_cannot_lead_outside_the_folder(tmp_path):
    dcp.save({"a": WHOLE}, checkpoint_id=tmp_path / "in")
    (tmp_path / "in/__0_0.distcp").rename(tmp_path / "__.distcp")
    metadata = tmp_path / "in/.metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__0_0.distcp", b"../__.distcp"))
    with pytest.raises(tk.DamagedError, match="not a path inside"):
        tk.read(tmp_path / "in")


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_corruption_raises_only_our_errors(tmp_path, name):
    dcp.save({"a": [WHOLE], "step": 3}, checkpoint_id=tmp_path)
    assert refusals(tmp_path / name, tmp_path) > 30
