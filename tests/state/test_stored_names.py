"""Class names are matched as text, so those of format 1 are written wherever the code now lives."""

import json

from torch.utils.data import DataLoader

import torchkeep as tk
from tests.runs import network, save_once


def stored(checkpoint, entry):
    return json.loads((checkpoint / f"{entry}.index.json").read_bytes())["value"]


def test_entries_are_stored_under_the_names_of_format_1(run):
    state = {"data": tk.resumable(DataLoader(range(4))), "own": tk.attributes(network(), "training")}
    checkpoint = save_once(run, state)
    assert {entry: stored(checkpoint, entry)["class"] for entry in (*state, "rng")} == {
        "data": "torchkeep.state.loader.progress:ResumableLoader",
        "own": "torchkeep.state.selections:Attributes",
        "rng": "torchkeep.state.randomness:GlobalGenerators",
    }


def test_what_torchkeep_hands_out_keeps_its_name_and_comes_back_as_itself(run):
    notes = {}
    with tk.Checkpointer(run, {"notes": notes}, background=False) as ckpt:
        resumed = ckpt.resume()
        ckpt.save(1, metrics={"loss": 0.5})
        notes.update(resumed=resumed, report=resumed.report, best=ckpt.best("loss", mode="min"), timing=ckpt.timings[0])
        notes.update(count=tk.count_parameters(network()), last=tk.Last(1), every=tk.Every(2))
        notes.update(rule=tk.Best("loss", mode="min"))
        ckpt.save(2)
    assert [value["class"] for value in stored(tk.find(run).path, "notes").values()] == [
        "torchkeep.training.resuming:Resumed",
        "torchkeep.names.report:LoadReport",
        "torchkeep.manifest.manifest:Extreme",
        "torchkeep.training.persisting:Timing",
        "torchkeep.training.models:ParameterCount",
        "torchkeep.catalog.retention:Last",
        "torchkeep.catalog.retention:Every",
        "torchkeep.catalog.retention:Best",
    ]
    restored = {}
    with tk.Checkpointer(run, {"notes": restored}) as ckpt:
        ckpt.resume()
    assert restored == notes
    assert list(map(type, restored.values())) == list(map(type, notes.values()))
