"""`load_weights`: where weights can come from, and what is said of a file that has none."""

import argparse
import os
import sys
import types
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import flip_bit, save_once
from tests.weights.test_matching import assert_holds, assert_loads, classifier, refused, under


def with_optimizer(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("entry", ["model", "state_dict", "model_state_dict", "net", "module", "params", "unheard_of"])
@pytest.mark.parametrize("zipped", [True, False])
def test_the_weights_are_found_beside_an_optimizer(tmp_path, entry, zipped):
    source = classifier()
    file = {"optimizer": with_optimizer(source)["optimizer"].state_dict(), entry: under("module.", source), "epoch": 3}
    torch.save(file, tmp_path / "a.bin", _use_new_zipfile_serialization=zipped)
    assert entry in str(assert_loads(classifier(), str(tmp_path / "a.bin"), source))


WRITERS = {
    "safetensors": lambda model, file: save_file(model.state_dict(), file.name),
    "npz": lambda model, file: np.savez(file, **model.state_dict()),
    "compressed npz": lambda model, file: np.savez_compressed(file, **model.state_dict()),
    "whole module": torch.save,
    "whole module in an entry": lambda model, file: torch.save({"model": nn.DataParallel(model), "epoch": 1}, file),
    "nested": lambda model, file: torch.save({"state": {"model": model.state_dict()}}, file),
    "in a list": lambda model, file: torch.save([model.state_dict(), 3], file),
    "parameters": lambda model, file: torch.save(model.state_dict(keep_vars=True), file),
    "protocol 5": lambda model, file: torch.save(model.state_dict(), file, pickle_protocol=5),
}
if hasattr(torch.jit, "script"):  # torch 2.16 cannot write TorchScript
    WRITERS["torchscript"] = lambda model, file: torch.jit.save(torch.jit.script(model), file)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_is_known_by_its_content(tmp_path, kind):
    source = classifier()
    with open(tmp_path / "download", "wb") as file:
        WRITERS[kind](source, file)
    assert_loads(classifier(), tmp_path / "download", source)


def test_a_mapping_is_a_source_and_is_not_changed():
    source = classifier()
    weights = under("module.", source)
    assert_loads(classifier(), weights, source)
    assert_loads(classifier(), {"model": weights, "step": 3}, source)
    assert_loads(classifier(), {name: value.numpy() for name, value in weights.items()}, source)
    assert list(weights) == list(under("module.", source))


def test_a_run_a_checkpoint_and_its_info_are_sources(run, tmp_path):
    first, second, ema = classifier(), classifier(), classifier()
    state = with_optimizer(classifier()) | {"ema": ema}
    with tk.Checkpointer(run, state) as ckpt:
        for step, source in enumerate([first, second], 1):
            state["model"].load_state_dict(source.state_dict())
            ckpt.save(step)
    assert_loads(classifier(), run, second)
    assert_loads(classifier(), run, ema, part="ema")
    assert_loads(classifier(), tk.find(run, 1), first)
    assert_loads(classifier(), tk.find(run, 1).path, first)
    tk.save(tmp_path / "one", {"net": first})
    assert_loads(classifier(), tmp_path / "one", first)


def test_damage_counts_in_the_weights_and_not_in_the_optimizer_of_a_checkpoint(run):
    source = classifier()
    path = save_once(run, with_optimizer(source))
    flip_bit(path / "optimizer.safetensors")
    assert_loads(classifier(), path, source)
    flip_bit(path / "model.safetensors")
    refused(tk.DamagedError, classifier(), path)


def test_damage_counts_in_the_weights_and_not_in_the_optimizer_of_a_file(tmp_path):
    source, path = classifier(), tmp_path / "a.pt"
    optimizer = with_optimizer(source)["optimizer"]
    torch.save({"model": source.state_dict(), "optimizer": optimizer.state_dict()}, path)
    flip_bit(path, path.read_bytes().index(optimizer.state[source.head.weight]["exp_avg"].numpy().tobytes()))
    assert_loads(classifier(), path, source)
    flip_bit(path, path.read_bytes().index(source.head.bias.detach().numpy().tobytes()))
    assert str(path) in refused(tk.DamagedError, classifier(), path)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("zipped", [True, False])
def test_weights_load_among_other_objects_and_no_code_runs(tmp_path, monkeypatch, whole, zipped):
    project = types.ModuleType("their_project")
    project.Config = type("Config", (), {"__module__": project.__name__})
    project.Net = type("Net", (nn.Sequential,), {"__module__": project.__name__})
    source = project.Net(OrderedDict(classifier().named_children()))
    source.register_buffer("cache", torch.ones(2), persistent=False)
    file = {
        "model": source if whole else source.state_dict(),
        "best": np.float64(0.5),
        "args": argparse.Namespace(out=Path("runs")),
        "config": project.Config(),
        "hook": MakesFolder(tmp_path / "made"),
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, project.__name__, project)
        torch.save(file, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    (tmp_path / "their_project.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    assert_loads(classifier(), tmp_path / "a.pt", source)
    assert not (tmp_path / "made").exists()
    assert project.__name__ not in sys.modules


@pytest.mark.parametrize("device", ["cuda:3", "mps"])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_saved_on_an_accelerator_loads(tmp_path, monkeypatch, device, zipped):
    source = classifier()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: device)
    torch.save(source.state_dict(), tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert device.encode() in (tmp_path / "a.pt").read_bytes()
    assert_loads(classifier(), tmp_path / "a.pt", source)


def test_a_file_with_the_strings_of_python_2_loads(tmp_path):
    source, path = classifier(), tmp_path / "a.pt"
    torch.save({"state_dict": source.state_dict(), "author": "Andre"}, path, _use_new_zipfile_serialization=False)
    data = path.read_bytes()
    for text in map(str.encode, ["state_dict", "author", "Andre", "storage", "cpu", *source.state_dict()]):
        # BINUNICODE becomes SHORT_BINSTRING, as Python 2 wrote a `str`.
        unicode = b"X" + len(text).to_bytes(4, "little") + text
        assert unicode in data
        data = data.replace(unicode, b"U" + bytes([len(text)]) + text.replace(b"Andre", b"Andr\xe9"))
    path.write_bytes(data)
    assert_loads(classifier(), path, source)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n", "LFS"),
        (b"<!DOCTYPE html>\n<html><body>Quota exceeded</body></html>", "HTML"),
        (b"\n<html><head><title>Sign in</title></head></html>", "HTML"),
        (b"", "empty"),
    ],
    ids=["pointer", "page", "bare page", "nothing"],
)
def test_a_failed_download_is_called_what_it_is(tmp_path, content, words):
    (tmp_path / "a.pth").write_bytes(content)
    message = refused(tk.TorchkeepError, classifier(), tmp_path / "a.pth")
    assert str(tmp_path / "a.pth") in message
    assert words in message


@pytest.mark.parametrize("kind", ["zip", "older", "safetensors"])
def test_a_half_downloaded_file_is_called_so(tmp_path, kind):
    weights, path = classifier(1000).state_dict(), tmp_path / "a.pth"
    if kind == "safetensors":
        save_file(weights, path)
    else:
        torch.save(weights, path, _use_new_zipfile_serialization=kind == "zip")
    os.truncate(path, path.stat().st_size // 2)
    message = refused(tk.DamagedError, classifier(1000), path)
    assert any(words in message for words in ("cut short", "incomplete", "truncated")), message


@pytest.mark.parametrize("strict", [True, False])
def test_the_placeholders_of_zero_3_are_called_so(tmp_path, strict):
    source, path = classifier(), tmp_path / "model_states.pt"
    weights = source.state_dict() | {name: torch.empty(0) for name, _ in source.named_parameters()}
    shapes = {name: parameter.shape for name, parameter in source.named_parameters()}
    torch.save({"module": weights, "param_shapes": [shapes], "ds_version": "0.14.0"}, path)
    assert "ZeRO-3" in refused(tk.UnsupportedError, classifier(), path, strict=strict)


def test_a_path_without_weights_is_named(tmp_path):
    (tmp_path / "folder").mkdir()
    torch.save({"epoch": 3}, tmp_path / "numbers.pt")
    with zipfile.ZipFile(tmp_path / "notes.zip", "w") as archive:
        archive.writestr("notes.txt", "nothing")
    for name in ("absent.pt", "folder"):
        assert name in refused(tk.NotFoundError, classifier(), tmp_path / name)
    for name in ("numbers.pt", "notes.zip"):
        assert name in refused(tk.TorchkeepError, classifier(), tmp_path / name, strict=False)


def gpt2(kind="GPT2LMHeadModel"):
    import transformers

    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return getattr(transformers, kind)(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


@pytest.mark.slow
@pytest.mark.parametrize(("shard", "sharded"), [("1GB", False), ("2KB", True)])
def test_a_transformers_folder_loads(tmp_path, shard, sharded):
    source = gpt2()
    source.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors.index.json").exists() == sharded
    assert_loads(gpt2(), tmp_path, source)
    assert "as transformers reads" in str(assert_loads(gpt2("GPT2Model"), tmp_path, source.transformer))


@pytest.mark.slow
def test_a_base_model_loads_into_one_with_a_head(tmp_path):
    source, model = gpt2("GPT2Model"), gpt2()
    torch.save(source.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, tmp_path / "pytorch_model.bin")
    assert "as transformers reads" in str(tk.load_weights(model, tmp_path))
    assert_holds(model.transformer, source)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("safe", [True, False])
def test_an_adapter_folder_loads_into_a_peft_model(tmp_path, safe):
    from peft import LoraConfig, get_peft_model

    def adapted():
        torch.manual_seed(0)
        return get_peft_model(classifier(), LoraConfig(r=2, target_modules=["stem"], modules_to_save=["head"]))

    source, model = adapted(), adapted()
    for parameter in source.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    source.save_pretrained(tmp_path, safe_serialization=safe)
    tk.load_weights(model, tmp_path)
    assert_holds(model, source)


def large(value):
    """400 MB, half of it in one tensor."""
    model = nn.ParameterList(torch.empty(rows, 1000) for rows in (50_000, *[5_000] * 10))
    for parameter in model:
        nn.init.constant_(parameter, value)
    return model


def write_large(kind, path):
    model = large(2.0)
    if kind == "torchkeep":
        tk.save(path, {"model": model})
    elif kind == "safetensors":
        save_file(model.state_dict(), path)
    else:
        torch.save({"model": model.state_dict()}, path, _use_new_zipfile_serialization=kind == "zip")


def extra_to_load(path):
    from benchmarks.groups.memory import watch_peak

    model, load = large(1.0), tk.load_weights
    rise = watch_peak()
    load(model, path)
    return rise(), {bound.item() for parameter in model for bound in parameter.detach().aminmax()}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from Linux's /proc")
@pytest.mark.parametrize("kind", ["zip", "older", "safetensors", "torchkeep"])
def test_a_large_model_loads_without_a_second_copy(tmp_path, kind):
    in_new_process(write_large, kind, tmp_path / "large")
    extra, values = in_new_process(extra_to_load, tmp_path / "large")
    assert values == {2.0}
    assert extra < 150e6
