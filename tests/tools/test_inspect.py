import argparse

import torch
from torch import nn

import torchkeep as tk
from tests.cli.commands import torchkeep


def layers():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)), nn.Linear(4, 2))


def test_alike_layers_are_folded_unless_all_are_asked_for(tmp_path):
    tk.save(tmp_path / "c", {"model": layers(), "note": "hello"})
    shown = torchkeep("inspect", tmp_path / "c")
    assert shown.status == 0
    assert all(part in shown.out for part in ("{0..11}", "(2, 4)", "float32", "'hello'", "model, note"))
    assert shown.out.count("weight") == 2
    assert torchkeep("inspect", tmp_path / "c", "--all").out.count("weight") == 13


def test_a_pickles_classes_and_tied_tensors_are_named(tmp_path):
    weight = torch.ones(3, 2, dtype=torch.bfloat16)
    torch.save({"model": {"a": weight, "b": weight}, "args": argparse.Namespace(lr=0.1)}, tmp_path / "c.pt")
    said = torchkeep("inspect", tmp_path / "c.pt", "--json").json
    assert (said["format"], said["entries"], said["size"]) == ("torch.save (zip)", ["model", "args"], 12)
    assert any("Namespace" in name for name in said["classes"])
    assert [(one["name"], one["shape"], one["dtype"], one["tied_to"]) for one in said["tensors"]] == [
        ("model.a", [3, 2], "bfloat16", None),
        ("model.b", [3, 2], "bfloat16", "model.a"),
    ]


def test_tensor_data_is_read_only_for_stats(tmp_path):
    path = tmp_path / "c.pt"
    torch.save({"w": torch.full((64,), 65, dtype=torch.uint8)}, path)
    path.write_bytes(path.read_bytes().replace(b"A" * 64, b"B" * 64))
    assert torchkeep("inspect", path).status == 0
    assert torchkeep("inspect", path, "--stats").status == 1


def test_stats_single_out_the_layer_with_a_nan(tmp_path):
    state = layers().state_dict()
    state["5.bias"] = torch.tensor([-2, 3, torch.nan, torch.inf])
    torch.save(state, tmp_path / "c.pt")
    tensors = torchkeep("inspect", tmp_path / "c.pt", "--stats", "--json").json["tensors"]
    assert {one["name"]: one["stats"] for one in tensors}["5.bias"] == {"min": -2, "max": 3, "nan": 1, "inf": 1}
    shown = torchkeep("inspect", tmp_path / "c.pt", "--stats").out
    assert "{0..4}" in shown
    assert "{6..11}" in shown


def test_markup_and_escape_codes_print_as_text(tmp_path):
    torch.save({"[red]w\x1b[2J": torch.ones(2)}, tmp_path / "a.pt")
    torch.save({"[red]w\x1b[2J": torch.zeros(2)}, tmp_path / "b.pt")
    for shown in (torchkeep("inspect", tmp_path / "a.pt"), torchkeep("diff", tmp_path / "a.pt", tmp_path / "b.pt")):
        assert "[red]w\\x1b[2J" in shown.out
        assert "\x1b" not in shown.out


def test_a_bad_path_gets_one_message(tmp_path):
    for words in (["inspect"], ["verify"], ["diff", tmp_path / "none"]):
        shown = torchkeep(*words, tmp_path / "none")
        assert (shown.status, shown.out, shown.err.count("\n")) == (2, "", 1)
        assert "none" in shown.err
