import argparse
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.runs import contents, flip_bit, save_once, train, training
from tests.sameness import assert_same, by_key


def weights():
    tied = torch.randn(3, 2)
    return {"a.w": tied, "b.w": tied, "b.t": torch.randn(2, 5).T, "b.n": torch.tensor(7), "c.none": torch.empty(0, 2)}


@pytest.mark.parametrize(
    ("name", "load"),
    [("w.safetensors", load_file), ("w.pt", lambda p: torch.load(p, weights_only=True, mmap=True)), ("w", tk.read)],
)
def test_the_weights_alone_are_written_and_only_floats_are_cast(tmp_path, name, load):
    own = weights()
    wrapped = {f"module.{key}": value for key, value in own.items()}
    torch.save({"state_dict": wrapped, "ema": weights(), "epoch": 3}, tmp_path / "in.pt")
    assert torchkeep("convert", tmp_path / "in.pt", tmp_path / name, "--dtype", "bf16").status == 0
    written = load(tmp_path / name)
    assert written.keys() == own.keys()
    for key, value in own.items():
        torch.testing.assert_close(written[key], value if key == "b.n" else value.bfloat16(), rtol=0, atol=0)


def test_a_part_is_renamed_and_filtered(tmp_path):
    ema = weights()
    torch.save({"model": weights(), "ema": ema}, tmp_path / "in.pt")
    words = "--part", "ema", "--rename", "b=head", "--only", "head", "--skip", "*.n"
    assert torchkeep("convert", tmp_path / "in.pt", tmp_path / "out.pt", *words).status == 0
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), {"head.w": ema["b.w"], "head.t": ema["b.t"]})


@pytest.mark.parametrize("other", ["ema", "critic"])
def test_a_model_that_is_left_behind_is_named_unless_the_part_was_chosen(tmp_path, other):
    model, source = torch.nn.Linear(2, 2), tmp_path / "run"
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "replay": {"seen": torch.ones(3, 2)}}
    others = {"ema": [parameter.detach().clone() for parameter in model.parameters()], "critic": torch.nn.Linear(2, 1)}
    save_once(source, state | {other: others[other]})
    with pytest.warns(tk.TorchkeepWarning, match=rf"also has some under {other}\. .* --part {other}"):
        tk.convert(source, tmp_path / "model.pt")
    with pytest.warns(tk.TorchkeepWarning, match=f"also has some under {other}") as said:
        tk.average([source, source], tmp_path / "mean.pt")
    assert len(said) == 1
    assert list(tk.read(tk.convert(source, tmp_path / "chosen.pt", part="model"))) == ["weight", "bias"]


def test_a_torchkeep_checkpoint_keeps_every_entry(tmp_path):
    state, other = training(), training()
    train(state)
    save_once(tmp_path / "run", state, step=4)
    with tk.Checkpointer(tmp_path / "next", other) as ckpt:
        assert ckpt.resume(tk.convert(tmp_path / "run", tmp_path / "copy")).step == 4
    assert_same(by_key(contents(other)), by_key(contents(state)), "state")
    torch.save({"model": weights(), "epoch": 3, "args": argparse.Namespace(lr=0.5)}, tmp_path / "in.pt")
    read = tk.read(tk.convert(tmp_path / "in.pt", tmp_path / "whole"))
    assert (list(read), read["epoch"]) == (["model", "epoch", "args"], 3)


def test_a_failure_changes_nothing_and_force_spares_sources_and_other_folders(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out.pt"
    tk.save(source, weights())
    out.write_text("mine")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").touch()
    for words, said in [
        ((out,), "--force"),
        ((source, "--force"), "would delete the source"),
        ((tmp_path / "notes", "--force"), "no checkpoint"),
        ((out, "--force", "--dtype", "int8"), "float"),
        ((out, "--force", "--only", "z"), "matches no name"),
        ((out, "--force", "--rename", "a=b"), "taken"),
    ]:
        outcome = torchkeep("convert", source, *words)
        assert (outcome.status, said in outcome.err) == (2, True), outcome
    tk.convert(source, tmp_path / "copy")
    assert list(tk.read(tk.convert(source, tmp_path / "copy", only="a", force=True))) == ["a.w"]
    flip_bit(source / "model.safetensors")
    assert torchkeep("convert", source, out, "--force").status == 1
    assert out.read_text() == "mine"
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out.pt", "notes", "copy"}


@pytest.mark.slow
def test_gpt2_loads_in_transformers_with_equal_logits(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    config.save_pretrained(tmp_path / "base")
    save_once(tmp_path / "run", {"model": model})
    words = "--config", tmp_path / "base", "--shard-size", "20kB"
    assert torchkeep("convert", tmp_path / "run", tmp_path / "hf", *words).status == 0
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) > 1
    tk.convert(tmp_path / "hf", tmp_path / "joined", to="hf")
    tokens = torch.arange(9)[None]
    for folder in ("hf", "joined"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_converting_and_averaging_stream(tmp_path):
    save_file({f"layer.{n}": torch.zeros(1 << 20) for n in range(96)}, tmp_path / "in.safetensors")
    script = """
import re, torchkeep as tk
convert, average = tk.convert, tk.average
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = peak()
convert("in.safetensors", "a.pt")
convert("a.pt", "b")
average(["a.pt", "b"], "c.safetensors", dtype="float16")
print(peak() - before)
"""
    grown = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert int(grown.stdout) < 256
