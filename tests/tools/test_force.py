import shutil

import pytest
import torch

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.runs import files_in, network, save_once, steps_in
from torchkeep.tools import weight_files


def test_force_spares_runs_parts_of_the_source_and_unrelated_files(tmp_path):
    model, old, run, hf = network(), tmp_path / "old", tmp_path / "run", tmp_path / "hf"
    old.mkdir()
    source = old / "step_1.pt"
    torch.save({"model": model.state_dict(), "step": 1}, source)
    step = save_once(run, {"model": model})
    tk.convert(source, hf, config={"model_type": "toy"})
    tk.convert(source, tmp_path / "ours")
    (hf / "tokenizer.json").write_text("{}")
    (tmp_path / "ours/notes.txt").touch()
    (run / "train.log").touch()
    before = files_in(tmp_path)
    for words, said in [
        (("convert", source, run), "is a run"),
        (("average", source, source, "-o", run), "is a run"),
        (("convert", run, step), "part of a run"),
        (("convert", source, step / "model.safetensors"), "part of a run"),
        (("convert", source, hf, "--to", "hf"), "tokenizer.json"),
        (("convert", source, tmp_path / "ours"), "notes.txt"),
        (("convert", hf, hf / "model.safetensors", "--only", "fc"), "inside the source"),
        (("import", old, source), "inside the source"),
        (("import", old, run), "train.log"),
    ]:
        outcome = torchkeep(*words, "--force")
        assert (outcome.status, said in outcome.err) == (2, True), outcome
    assert files_in(tmp_path) == before


def test_force_replaces_what_the_same_command_wrote(tmp_path):
    model, old, run = network(), tmp_path / "old", tmp_path / "run"
    old.mkdir()
    torch.save({"model": model.state_dict(), "step": 7, "loss": 0.5}, old / "a.pt")
    (tmp_path / "config.json").write_text("{}")
    for words in [
        ("import", old, run),
        ("convert", run, run / "weights.safetensors"),
        ("convert", run, tmp_path / "copy"),
        ("convert", run, tmp_path / "hf", "--config", tmp_path / "config.json", "--shard-size", "70"),
    ]:
        assert [torchkeep(*words, *force).status for force in ((), (), ("--force",))] == [0, 2, 0], words
    assert steps_in(run) == [7]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "old").mkdir()
    torch.save({"model": network().state_dict(), "step": 7}, tmp_path / "old/a.pt")
    (tmp_path / "config.json").write_text('{"model_type": "toy"}')
    return tmp_path / "old/a.pt"


def commands(source, out):
    config = source.parent.parent / "config.json"
    return {
        "ours": ("convert", source, out),
        "hf": ("convert", source, out, "--config", config),
        "shards": ("average", source, source, "-o", out, "--config", config, "--shard-size", "70"),
        "pt": ("convert", source, out, "--to", "pt"),
        "run": ("import", source.parent, out),
    }


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("ours", name) for name in ("merged.safetensors", "data.index.json", "old_manifest.json", "a.index.json/b")),
        *(("hf", name) for name in ("pytorch_model.bin", "model.fp16.safetensors", "adapter_model.safetensors")),
        ("hf", "adapter_config.json"),
        ("shards", "model-00001-of-00099.safetensors"),
        *(("run", f"{{step}}/{name}") for name in ("notes.txt", "merged.safetensors", "samples/a.png")),
        *(("run", name) for name in ("step-00000009-abcd/notes.txt", "step-00000009-abcd", "metrics.jsonl.bak")),
    ],
)
def test_a_file_of_the_users_stops_every_command(tmp_path, source, kind, name):
    out = tmp_path / "out"
    assert torchkeep(*commands(source, out)[kind]).status == 0
    mine = out / name.format(step=max(out.glob("step-*"), default=out).name)
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    before = files_in(tmp_path)
    for words in commands(source, out).values():
        assert torchkeep(*words, "--force").status == 2, words
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("kind", ["ours", "hf", "shards", "pt"])
def test_any_format_replaces_any_other(tmp_path, source, kind):
    for other in ("ours", "hf", "shards", "pt", "run"):
        both = commands(source, tmp_path / other)
        assert [torchkeep(*both[name], "--force").status for name in (kind, other)] == [0, 0], other


def test_a_damaged_or_unfinished_checkpoint_is_replaced(tmp_path, source, run):
    words = commands(source, run)["run"]
    torchkeep(*words)
    step = tk.find(run).path
    unfinished = shutil.copytree(step, run / "step-00000009-abcd")
    (unfinished / "manifest.json").rename(unfinished / ".unfinished")
    (step / "manifest.json").write_text("torn")
    assert torchkeep(*words, "--force").status == 0
    assert steps_in(run) == [7]


def test_a_manifest_that_the_user_wrote_over_ours_stays(tmp_path, source, run):
    words = commands(source, run)["run"]
    torchkeep(*words)
    (tk.find(run).path / "manifest.json").write_text('{"licence": "MIT"}')
    before = files_in(tmp_path)
    outcome = torchkeep(*words, "--force")
    assert (outcome.status, "manifest.json" in outcome.err) == (2, True)
    assert files_in(tmp_path) == before


def test_what_the_new_output_has_no_successor_for_stays(tmp_path, source):
    with pytest.warns(tk.TorchkeepWarning, match="no config"):
        tk.convert(source, tmp_path / "hf", to="hf")
    shutil.copy(tmp_path / "config.json", tmp_path / "hf")
    (tmp_path / "theirs").mkdir()
    torch.save(network().state_dict(), tmp_path / "theirs/pytorch_model.bin")
    (tmp_path / "notes").write_text("mine")
    before = files_in(tmp_path)
    for out, to, said in [
        ("hf", "hf", "config.json"),
        ("theirs", "hf", "pytorch_model.bin"),
        ("new/../theirs", "torchkeep", "pytorch_model.bin"),
        ("notes", "torchkeep", "no checkpoint"),
    ]:
        outcome = torchkeep("convert", source, tmp_path / out, "--to", to, "--force")
        assert (outcome.status, said in outcome.err.splitlines()[-1]) == (2, True), outcome
    assert files_in(tmp_path) == before


def test_a_file_that_is_added_during_the_conversion_stays(tmp_path, source, monkeypatch):
    def write_slowly(*arguments, write=weight_files.write_pt):
        write(*arguments)
        (tmp_path / "out/notes.txt").write_text("mine")

    tk.convert(source, tmp_path / "out")
    monkeypatch.setattr(weight_files, "write_pt", write_slowly)
    with pytest.raises(tk.UsageError, match=r"notes\.txt"):
        tk.convert(source, tmp_path / "out", to="pt", force=True)
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
