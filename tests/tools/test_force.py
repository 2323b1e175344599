import torch

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.runs import files_in, network, save_once, steps_in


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
