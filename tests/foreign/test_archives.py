"""Checkpoints inside ordinary zip and tar files."""

import json
import shutil
import tarfile
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.foreign.damage import refusals
from tests.foreign.test_downloads import site  # noqa: F401
from tests.foreign.test_folders import OTHER, WEIGHTS, put, same, sharded
from tests.runs import save_once, train, training
from torchkeep.foreign import archive_store

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
KINDS = ["zip", "tar", "gztar", "bztar", "xztar"]


def packed(folder, kind="zip", *, with_folder=False):
    """Pack a folder's contents, or the folder itself, and delete it."""
    root, base = (folder.parent, folder.name) if with_folder else (folder, ".")
    path = folder.parent / shutil.make_archive(f"{folder}-packed", kind, root, base)
    shutil.rmtree(folder)
    return path


def as_nemo(folder):
    """As NeMo's SaveRestoreConnector packs a model."""
    put(folder, {"model_config.yaml": "sample_rate: 16000\n", "0a1b_tokenizer.model": "pieces"})
    return packed(folder, "tar").rename(folder.with_suffix(".nemo"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("with_folder", [False, True])
def test_an_archive_is_read_as_the_folder_that_it_unpacks_to(tmp_path, kind, with_folder):
    sharded(tmp_path / "model")
    put(tmp_path / "model", {"config.json": '{"size": 3}', "._model.safetensors": "a resource fork"})
    path = packed(tmp_path / "model", kind, with_folder=with_folder)
    same(tk.read(path), WEIGHTS)
    same(tk.read(tmp_path), WEIGHTS)
    exported = tk.convert(path, tmp_path / "out", to="hf")
    same(tk.read(exported), WEIGHTS)
    assert json.loads((exported / "config.json").read_text())["size"] == 3


def test_a_compressed_member_of_several_blocks_is_read_in_any_order(tmp_path):
    weights = {f"w{n}": torch.randn(n * 250_000 + 1) for n in range(4)}
    path = packed(put(tmp_path / "model", {"any_name": weights}))
    same(tk.read(path), weights)
    assert torchkeep("verify", path).status == 0


def test_one_of_several_checkpoints_is_picked_by_a_path_into_the_archive(tmp_path):
    path = packed(put(tmp_path / "run", {"step1.pt": OTHER, "step2.pt": WEIGHTS}), with_folder=True)
    with pytest.raises(tk.UsageError, match=r"Pick one, such as .*run-packed\.zip/run/step2\.pt"):
        tk.read(path)
    same(tk.read(path / "run/step2.pt"), WEIGHTS)
    with pytest.raises(tk.NotFoundError, match=r"step3\.pt"):
        tk.read(path / "run/step3.pt")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_packed_run_of_torchkeeps_own_resumes_exactly_and_is_verified(tmp_path, kind):
    state = training()
    train(state)
    save_once(tmp_path / "old", state)
    path = packed(tmp_path / "old", kind, with_folder=True)
    expected = train(state)
    assert torchkeep("verify", path, "--json").json["checkpoints"][0]["format"] == "torchkeep"
    resumed = training()
    with tk.Checkpointer(tmp_path / "new", resumed) as checkpointer:
        checkpointer.resume(initial=path)
        assert train(resumed) == expected


def test_stable_baselines(tmp_path):
    stable_baselines3 = pytest.importorskip("stable_baselines3")
    agent = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", n_steps=8, batch_size=8, n_epochs=1, device="cpu")
    agent.learn(8).save(tmp_path / "agent.zip")
    read = tk.read(tmp_path / "agent.zip")
    same(read["policy"], agent.policy.state_dict())
    assert read["data"]["num_timesteps"] == 8
    same(tk.read(tk.convert(tmp_path / "agent.zip", tmp_path / "policy.safetensors")), dict(read["policy"]))

    policy = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", device="cpu").policy
    with (
        tk.Checkpointer(tmp_path / "run", {"policy": policy, "optimizer": policy.optimizer}) as checkpointer,
        pytest.warns(tk.InexactWarning, match="policy.optimizer"),
    ):
        checkpointer.resume(initial=tmp_path / "agent.zip")
    same(policy.state_dict(), agent.policy.state_dict())
    same(policy.optimizer.state_dict()["state"], agent.policy.optimizer.state_dict()["state"])


def test_an_archive_is_downloaded_and_one_that_is_cut_short_is_not_kept(site, tmp_path):  # noqa: F811
    whole = packed(put(tmp_path / "model", {"model.pt": WEIGHTS})).read_bytes()
    site.body = whole[:-30]
    with pytest.raises(tk.DamagedError, match="cut short"):
        tk.read(site.url)
    site.body = whole
    same(tk.read(site.url), WEIGHTS)


def test_nemo(tmp_path):
    same(tk.read(as_nemo(put(tmp_path / "one", {"model_weights.ckpt": WEIGHTS, "0a1b_means.pt": OTHER}))), WEIGHTS)
    dcp.save(WEIGHTS, checkpoint_id=tmp_path / "distributed/model_weights")
    same(tk.read(as_nemo(tmp_path / "distributed")), WEIGHTS)


@pytest.mark.parametrize("folder", ["mp_rank_00", "tp_rank_00_pp_rank_000"])
def test_a_model_parallel_nemo_model_is_refused(tmp_path, folder):
    with pytest.raises(tk.UnsupportedError, match="split over ranks"):
        tk.read(as_nemo(put(tmp_path / "model", {f"{folder}/model_weights.ckpt": WEIGHTS})))


def test_damage_is_noticed_by_a_small_view_of_a_large_storage(tmp_path):
    """ZeRO's parameters are such views, and one CRC covers them all."""
    storage = torch.zeros(5 << 20, dtype=torch.uint8)
    storage[-64:] = 7
    path = put(tmp_path, {"model.pt": {f"w{n}": storage[n : n + 4] for n in range(3)}}) / "model.pt"
    same(tk.read(path)["w2"], storage[2:6])
    path.write_bytes(path.read_bytes().replace(b"\7" * 64, bytes(64)))
    assert len(torchkeep("verify", path, "--json").json["checkpoints"][0]["damage"]) == 3


def test_a_zips_crc_is_checked_for_a_format_that_has_none(tmp_path):
    data = save({"a": torch.full((3_000_000,), 7, dtype=torch.uint8), "b": torch.ones(1)})
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("model.safetensors", data)
    assert torchkeep("verify", tmp_path / "model.zip", "--json").json["checkpoints"][0]["checksums"]
    (tmp_path / "model.zip").write_bytes((tmp_path / "model.zip").read_bytes().replace(b"\7" * 9, b"\7" * 8 + b"!", 1))
    with pytest.raises(tk.DamagedError, match="CRC"):
        tk.convert(tmp_path / "model.zip", tmp_path / "b.pt", only="b")


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_that_is_cut_short_is_damaged(tmp_path, kind):
    path = packed(put(tmp_path / "model", {"model.pt": {"w": torch.randn(300_000)}}), kind)
    path.write_bytes(path.read_bytes()[:-100_000])
    with pytest.raises(tk.DamagedError, match="cut short"):
        tk.read(path)
    assert torchkeep("verify", path, "--json").json["checkpoints"][0]["damage"]


def test_a_tar_that_is_cut_between_two_files_is_damaged(tmp_path):
    path = packed(put(tmp_path / "parts", {"model.pt": WEIGHTS, "optimizer.pt": OTHER}), "tar")
    with tarfile.open(path) as archive:
        last = archive.getmembers()[-1].offset
    path.write_bytes(path.read_bytes()[:last])
    with pytest.raises(tk.DamagedError, match="cut short"):
        tk.read(path)


def test_links_lead_only_to_the_archives_own_files(tmp_path):
    put(tmp_path, {"outside.pt": OTHER, "cache/blobs/0a1b": WEIGHTS})
    (tmp_path / "cache/inside.pt").symlink_to("blobs/0a1b")
    (tmp_path / "cache/outside.pt").symlink_to(tmp_path / "outside.pt")
    path = packed(tmp_path / "cache", "tar")
    same(tk.read(path / "inside.pt"), WEIGHTS)
    with pytest.raises(tk.NotFoundError):
        tk.read(path / "outside.pt")


def test_a_name_that_leads_out_of_the_archive_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("../model.safetensors", save(WEIGHTS))
    with pytest.raises(tk.DamagedError, match="not a path inside"):
        tk.read(tmp_path / "model.zip")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_that_unpacks_past_the_limit_is_refused(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(archive_store, "FREE_EXPANSION", 1 << 20)
    with pytest.raises(tk.UnsupportedError, match="past the limit"):
        tk.read(packed(put(tmp_path / "model", {"model.pt": {"w": torch.zeros(1 << 20)}}), kind))


def test_an_archive_is_not_replaced_by_its_own_conversion(tmp_path):
    path = packed(put(tmp_path / "model", {"model.pt": WEIGHTS}), with_folder=True)
    with pytest.raises(tk.UsageError, match="would delete the source"):
        tk.convert(path, path, to="pt", force=True)


def test_an_exported_program_is_no_ordinary_archive(tmp_path):
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    torch.export.save(program, tmp_path / "model.pt2")
    with pytest.raises(tk.UnsupportedError):
        tk.read(tmp_path / "model.pt2")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_corruption_raises_only_our_errors(tmp_path, kind):
    assert refusals(packed(put(tmp_path / "model", {"model.pt": WEIGHTS}), kind), rounds=100) > 10
