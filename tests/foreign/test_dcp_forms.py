"""torch.distributed.checkpoint's other forms, as real ranks write them: safetensors, and metadata for each rank."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.foreign.damage import refusals
from tests.ranks import on_ranks
from tests.sameness import assert_same, by_key

pytestmark = pytest.mark.slow

WEIGHTS = {
    "rows": torch.arange(35.0).view(7, 5),
    "columns": torch.arange(24.0).view(4, 6).bfloat16(),
    "few": torch.arange(2.0),
    "same": torch.ones(3),
    "twin": torch.zeros(3),
    "one": torch.tensor([4.0]),
}
NO_COUNT = "does not record how many"


def write_all(root):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (3,))
    weights = WEIGHTS | {
        name: distribute_tensor(WEIGHTS[name], mesh, [Shard(axis)])
        for name, axis in {"rows": 0, "columns": 1, "few": 0}.items()
    }
    state = {"model": weights, "step": 3}
    as_safetensors = {"serialization_format": SerializationFormat.SAFETENSORS}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(root / "safetensors", **as_safetensors))
    dcp.save(state, storage_writer=dcp.FileSystemWriter(root / "files", single_file_per_rank=False))
    dcp.save(state, checkpoint_id=root / "ranks", use_collectives=False)
    dcp.save(state, storage_writer=dcp.FileSystemWriter(root / "both", **as_safetensors), use_collectives=False)
    for name, options in {"own": {}, "own-safetensors": as_safetensors}.items():
        own = {"same": torch.ones(2), "own": torch.tensor([dist.get_rank()]), f"only_{dist.get_rank()}": torch.ones(1)}
        dcp.save(own, storage_writer=dcp.FileSystemWriter(root / name, **options), use_collectives=False)
    dcp.save({"part": torch.ones(1 + dist.get_rank())}, checkpoint_id=root / "uneven", use_collectives=False)

    file_of = {name: 1 + position % 2 for position, name in enumerate(weights)}
    for name, consolidates in {"shards": False, "consolidated": True}.items():
        writer = dcp.HuggingFaceStorageWriter(
            str(root / name), file_of, save_distributed=True, enable_consolidation=consolidates
        )
        dcp.save(weights, storage_writer=writer)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("dcp")
    on_ranks(3, write_all, root)
    return root


def without(folder, pattern, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(pattern))


def assert_weights(actual):
    assert_same(by_key(actual), by_key(WEIGHTS))


@pytest.mark.parametrize(("form", "checksums"), [("safetensors", False), ("ranks", True), ("both", False)])
def test_shards_are_joined(written, form, checksums):
    read = tk.read(written / form)
    assert_same(by_key(read["model"]), by_key(WEIGHTS))
    assert read["step"] == 3
    assert torchkeep("verify", written / form, "--json").json["checkpoints"][0]["checksums"] is checksums


def test_hugging_face_shards_are_joined_with_a_word_about_what_they_do_not_record(written, tmp_path):
    with pytest.warns(tk.TorchkeepWarning, match=f"3 ranks, and {NO_COUNT}"):
        assert_weights(tk.read(tk.convert(written / "shards", tmp_path / "model.safetensors")))
    assert_weights(tk.read(written / "consolidated"))


@pytest.mark.parametrize(
    ("form", "pattern", "fact"),
    [
        ("safetensors", "__2_*", "__2_0.distcp is missing"),
        ("ranks", "__2*", "chunks of model.rows do not cover it.*every rank"),
        ("ranks", "__1*", "no __1.metadata"),
        ("ranks", "__2.metadata", "no __2.metadata"),
        ("shards", "shard-00001-*", "no shard-00001"),
        ("shards", "shard-00002-*", "no shard-00002"),
        ("shards", "shard-00002-model-00001-*", "shards of .* do not cover it"),
    ],
)
def test_a_missing_rank_is_an_error(written, form, pattern, fact, tmp_path):
    with pytest.raises(tk.DamagedError, match=fact):
        tk.read(without(written / form, pattern, tmp_path))


def test_the_first_ranks_shards_alone_are_not_taken_for_the_weights(written, tmp_path):
    with pytest.raises(tk.UnsupportedError, match="shards of one rank"):
        tk.read(without(written / "shards", "shard-0000[23]-*", tmp_path))


@pytest.mark.parametrize("form", ["shards", "files", "safetensors"])
def test_no_single_file_is_taken_for_the_weights(written, form, tmp_path):
    files = [file for file in (written / form).iterdir() if file.name != ".metadata"]
    assert files
    for file in files:
        with pytest.raises(tk.UnsupportedError, match=r"one rank's part .* Give the folder"):
            tk.convert(file, tmp_path / "model.safetensors")


def test_a_renamed_shard_is_told_by_its_offsets(written, tmp_path):
    shutil.copy(written / "shards/shard-00002-model-00001-of-00002.safetensors", tmp_path / "model.safetensors")
    with pytest.raises(tk.UnsupportedError, match="one rank's part"):
        tk.read(tmp_path)


@pytest.mark.parametrize("form", ["own", "own-safetensors"])
def test_values_that_differ_by_rank_are_named(written, form):
    with pytest.warns(tk.TorchkeepWarning, match=r"values of their own for own\. "):
        read = tk.read(written / form)
    assert read.keys() == {"same", "own", "only_0", "only_1", "only_2"}
    assert read["own"].item() == 0


def test_plain_tensors_that_the_ranks_cut_themselves_are_refused(written):
    with pytest.raises(tk.UnsupportedError, match="part of another shape"):
        tk.read(written / "uneven")


@pytest.mark.filterwarnings("ignore::torchkeep.TorchkeepWarning")
@pytest.mark.parametrize(
    "file", ["both/__1.metadata", "both/__0_0.distcp", "shards/shard-00002-model-00001-of-00002.safetensors"]
)
def test_corruption_raises_only_our_errors(written, file, tmp_path):
    folder = shutil.copytree((written / file).parent, tmp_path / "copy")
    assert refusals(folder / (written / file).name, folder, rounds=80) > 10
