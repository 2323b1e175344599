"""Each rank describes its own shards and reads no other's description, and every tool takes such a checkpoint."""

import json
import random
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import torchkeep as tk
from tests.frozen.test_format_1 import SAMPLES
from tests.fuzzing import mutated_json, sealed_manifest, unsealed, vouching_for
from tests.ranks import on_ranks
from tests.runs import collected_warnings, flip_bit
from tests.sameness import assert_same
from torchkeep.manifest.hashing import digest
from torchkeep.storage.local import LocalStore
from torchkeep.tools.verifying import verify


def build():
    model = fully_shard(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, 4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    state = {"model": model, "optimizer": optimizer}
    if dist.get_rank() > 0:
        state["own"] = tk.per_rank({"seen": torch.full((dist.get_rank(),), 7)})
    return state


def refusal(path, state):
    with pytest.raises(tk.UnsupportedError) as refused:
        tk.save(path, state)
    return str(refused.value)


def _save_and_resume(directory):
    rank, state = dist.get_rank(), build()
    keep = [tk.Best("loss", mode="min", entries=["model"])]
    with tk.Checkpointer(directory / "run", state, keep=keep, mirror=directory / "mirror") as ckpt:
        ckpt.save(1, metrics={"loss": 1.0})
        ckpt.save(2, metrics={"loss": 2.0})
    weights = {name: value.full_tensor() for name, value in state["model"].state_dict().items()}
    dist.barrier()

    state = build()
    with (
        patch.object(LocalStore, "open", autospec=True, side_effect=LocalStore.open) as opening,
        collected_warnings(),
        tk.Checkpointer(directory / "run", state) as ckpt,
    ):
        ckpt.resume(without=[] if rank else ["own"])
    opened = {Path(call.args[1]).name for call in opening.call_args_list}

    mesh = init_device_mesh("cpu", (3,))
    # Every rank claims the rows of a tensor of another length.
    rows = DTensor.from_local(torch.ones(2), mesh, [Shard(0)], shape=torch.Size([6]), stride=(1,))
    other = DTensor.from_local(torch.ones(3), mesh, [Shard(0)], shape=torch.Size([9]), stride=(1,))
    empty = DTensor.from_local(torch.ones(2, 0), mesh, [Shard(0)], shape=torch.Size([6, 0]), stride=(1, 1))
    tk.save(directory / "empty", {"values": {"empty": empty, "rows": rows}})
    refusals = [
        refusal(directory / "lengths", {"values": {"rows": other if rank == 1 else rows}}),
        refusal(directory / "whole", {"kept": rows, "values": {"rows": torch.ones(6) if rank == 1 else rows}}),
        refusal(directory / "gap", {"kept": rows, "values": {} if rank == 1 else {"rows": rows}}),
        refusal(directory / "marked", {"kept": rows, "values": tk.per_rank({}) if rank == 1 else {"rows": rows}}),
    ]
    return {"weights": weights, "opened": opened, "refusals": refusals}


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    directory = tmp_path_factory.mktemp("three")
    return directory, on_ranks(3, _save_and_resume, directory)


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copytree(tk.find(SAMPLES / "rank-indexes").path, tmp_path / "sample"))


def requirements(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())["requires"]


@pytest.mark.slow
def test_a_rank_reads_only_its_own_indexes(three):
    _, outcomes = three
    for rank, outcome in enumerate(outcomes):
        entries = ["model", "optimizer", "rng", *(["own"] if rank else [])]
        of_ranks = {name for name in outcome["opened"] if ".rank" in name and name.endswith(".json")}
        assert of_ranks == {f"{entry}.rank{rank}.index.json" for entry in entries}


@pytest.mark.slow
def test_thinned_mirrored_and_synced_checkpoints_are_whole(three, tmp_path):
    directory, outcomes = three
    tk.sync(directory / "mirror", tmp_path / "copy")
    for run in (directory / "run", directory / "mirror", tmp_path / "copy"):
        assert [result.damage for result in verify(run)] == [[], []]
        for checkpoint in tk.checkpoints(run):
            assert requirements(checkpoint.path) == ["rank-indexes"]
            assert_same(dict(tk.read(checkpoint)["model"]), outcomes[0]["weights"])
    assert {file.name.partition(".")[0] for file in tk.find(directory / "run", 1).path.iterdir()} == {
        "model",
        "manifest",
    }


@pytest.mark.slow
def test_a_per_rank_entry_that_rank_0_lacks_is_read_from_the_first_rank_that_has_it(three):
    assert tk.read(three[0] / "run")["own"]["seen"].tolist() == [7]


@pytest.mark.slow
def test_a_sharded_tensor_may_be_empty(three):
    assert_same(tk.read(three[0] / "empty")["values"], {"empty": torch.ones(6, 0), "rows": torch.ones(6)})
    assert verify(three[0] / "empty")[0].damage == []


@pytest.mark.slow
def test_shards_that_make_up_no_tensor_are_refused_on_all_ranks_and_leave_nothing(three):
    directory, outcomes = three
    assert outcomes[0]["refusals"] == outcomes[1]["refusals"] == outcomes[2]["refusals"]
    assert all("values.rows: the ranks' shards do not make up one" in each for each in outcomes[0]["refusals"])
    assert [file for name in ("lengths", "whole", "gap", "marked") for file in (directory / name).iterdir()] == []


def test_a_copy_for_one_process_requires_nothing(sample, tmp_path):
    with collected_warnings():
        tk.convert(sample, tmp_path / "single")
    assert (requirements(sample), requirements(tmp_path / "single")) == (["rank-indexes"], [])
    assert_same(tk.read(tmp_path / "single")["optimizer"], tk.read(sample)["optimizer"])


@pytest.mark.parametrize("name", ["model.rank1.index.json", "own.rank0.index.json"])
@pytest.mark.parametrize("harm", [flip_bit, Path.unlink])
def test_damage_to_a_rank_s_index_is_named(sample, tmp_path, name, harm):
    harm(sample / name)
    for use in (lambda: tk.read(sample), lambda: tk.sync(sample, tmp_path / "copy")):
        with pytest.raises(tk.DamagedError, match=name):
            use()
    [result] = verify(sample)
    assert [name in damage.message for damage in result.damage] == [True]


@pytest.mark.parametrize("name", ["model.index.json", "model.rank1.index.json", "own.index.json"])
def test_an_index_that_torchkeep_did_not_write_raises_only_its_own_errors(sample, name):
    generator, entry = random.Random(0), name.partition(".")[0]
    sound = {file.name: file.read_bytes() for file in sample.glob("*.json")}
    refused = 0
    for _ in range(40):
        changed = index = mutated_json(generator, sound[name])
        fields = json.loads(unsealed(sound["manifest.json"]))
        if ".rank" in name:
            index = sound[f"{entry}.index.json"].replace(digest(sound[name]).encode(), digest(changed).encode())
            fields["entries"][entry]["files"][name] = len(changed)
        (sample / name).write_bytes(changed)
        (sample / f"{entry}.index.json").write_bytes(index)
        (sample / "manifest.json").write_bytes(vouching_for(sealed_manifest(json.dumps(fields).encode()), entry, index))
        with suppress(tk.TorchkeepError):
            verify(sample)
        try:
            with collected_warnings():
                tk.read(sample)
        except tk.TorchkeepError:
            refused += 1
    assert refused > 10
