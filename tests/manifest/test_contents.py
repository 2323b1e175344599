"""What manifests, indexes and file names promise to other readers of the format."""

import json
import math

import pytest
import torch

import torchkeep as tk
from tests.runs import marked, save_once
from tests.sameness import assert_same


def refuse_constant(name):
    raise AssertionError(f"strict JSON has no {name}")


def test_every_json_file_is_strict_when_numbers_are_not_finite(run):
    state = {"values": {"best": math.inf, "fill": math.nan}}
    with tk.Checkpointer(run, state, config={"clip": -math.inf}) as ckpt:
        ckpt.save(1, metrics={"loss": math.nan, "worst": math.inf})
    files = {
        file.name: json.loads(file.read_bytes(), parse_constant=refuse_constant)
        for file in tk.find(run).path.glob("*.json")
    }
    assert "values.index.json" in files
    assert files["manifest.json"]["metrics"] == {"loss": "nan", "worst": "inf"}


def test_a_config_that_looks_like_a_tag_comes_back_as_it_was(run):
    config = {"price": {"$": "float", "text": "1.5"}, "nested": [{"$": 1}]}
    save_once(run, marked(), config=config)
    assert tk.find(run).config == config


def test_no_file_has_a_name_that_windows_reserves(tmp_path):
    state = {name: torch.randn(2) for name in ("con", "AUX", "nul", "com1", "lpt9")}
    tk.save(tmp_path / "one", state)
    stems = {file.name.partition(".")[0].lower() for file in (tmp_path / "one").iterdir()}
    assert stems.isdisjoint(name.lower() for name in state)
    assert_same(tk.read(tmp_path / "one"), state)


@pytest.mark.parametrize("entry", ["model", "Model"])
def test_an_entry_keeps_its_plain_file_name_unless_one_in_lower_case_has_it(tmp_path, entry):
    tk.save(tmp_path / "alone", {entry: torch.ones(1)})
    assert (tmp_path / "alone" / f"{entry}.safetensors").is_file()
    tk.save(tmp_path / "both", {entry: torch.ones(1), "MODEL": torch.ones(1), "model": torch.ones(1)})
    plain_names = [file.name for file in (tmp_path / "both").glob("*.safetensors") if "~" not in file.name]
    assert plain_names == ["model.safetensors"]
