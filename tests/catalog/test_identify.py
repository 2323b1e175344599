"""Other tools also write files called `manifest.json` and `*.index.json`. Every entry point tells theirs from ours."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.runs import network, save_steps, steps_in

OTHERS_FILES = {
    "a manifest": {"manifest.json": {"name": "my model"}},
    "a manifest with a checksum": {"manifest.json": {"checksum": "0123456789abcdef", "format": "theirs"}},
    "an index": {"vocab.index.json": {"cat": 0}},
    "an index named as ours would be": {"model.index.json": {"cat": 0}},
    "both": {"manifest.json": {"name": "my model"}, "vocab.index.json": {"cat": 0}},
}


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("extra", OTHERS_FILES)
def test_a_hugging_face_folder_with_files_named_like_ours_is_read(tmp_path, extra, sharded):
    folder, weights = tmp_path / "model", network().state_dict()
    folder.mkdir()
    documents = {"config.json": {"model_type": "test"}, **OTHERS_FILES[extra]}
    name = "model-00001-of-00001.safetensors" if sharded else "model.safetensors"
    safetensors.torch.save_file(weights, folder / name)
    if sharded:
        documents["model.safetensors.index.json"] = {"weight_map": dict.fromkeys(weights, name)}
    for file, document in documents.items():
        (folder / file).write_text(json.dumps(document, indent=2))

    model = network()
    tk.load_weights(model, folder)
    assert torch.equal(model.fc.weight, weights["fc.weight"])
    assert tk.read(folder).keys() == weights.keys()
    assert tk.read(tk.convert(folder, tmp_path / "out.pt")).keys() == weights.keys()
    assert [each["damage"] for each in torchkeep("verify", folder, "--json").json["checkpoints"]] == [[]]
    with pytest.raises(tk.NotFoundError, match="no run"):
        tk.sync(folder, tmp_path / "copy")


def test_a_run_with_someones_manifest_is_still_a_run(run):
    save_steps(run, [1, 2])
    (run / "manifest.json").write_text('{"experiment": "a"}')
    assert steps_in(run) == [1, 2]
    assert tk.read(run)["notes"] == {"mark": 2}
    assert [each["damage"] for each in torchkeep("verify", run, "--json").json["checkpoints"]] == [[], []]


def test_our_data_file_alone_in_a_folder_is_plain_safetensors(tmp_path):
    model = network()
    tk.save(tmp_path / "ours", model)
    (tmp_path / "theirs").mkdir()
    shutil.copy(tmp_path / "ours" / "model.safetensors", tmp_path / "theirs")
    (tmp_path / "theirs" / "model.index.json").write_text('{"cat": 0}')
    assert torch.equal(tk.read(tmp_path / "theirs")["fc.weight"], model.fc.weight)


@pytest.mark.parametrize("ruined", [["manifest.json"], ["model.index.json"], ["manifest.json", "model.index.json"]])
def test_a_damaged_checkpoint_is_never_read_unverified_as_another_tools(tmp_path, ruined):
    tk.save(tmp_path / "ours", network())
    for name in ruined:
        path = tmp_path / "ours" / name
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(tk.DamagedError):
        tk.read(tmp_path / "ours")
