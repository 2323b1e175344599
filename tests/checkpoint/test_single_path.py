import shutil

import pytest
import torch

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import contents, files_in, flip_bit, network, resume_elsewhere, save_once, train, training
from tests.sameness import assert_same, by_key


def test_plain_values_are_read_back_nested_as_written_with_nothing_added(tmp_path):
    state = {"step": 7, "best": 0.3, "name": "a", "weights": torch.randn(3), "history": [1, {"loss": torch.ones(1)}]}
    tk.save(tmp_path / "new" / "folder", state)
    assert_same(in_new_process(tk.read, str(tmp_path / "new" / "folder")), state)


def test_an_optimizer_is_read_by_parameter_name(tmp_path):
    state = training()
    train(state)
    tk.save(tmp_path / "one", state)
    stored = tk.read(tmp_path / "one")
    assert_same(by_key(stored["model"]), contents(state["model"]))
    moments = state["optimizer"].state[state["model"].fc.weight]
    assert_same(by_key(stored["optimizer"]["state"]["model.fc.weight"]), by_key(moments))
    assert [group["lr"] for group in stored["optimizer"]["param_groups"]] == [0.01]


@pytest.mark.parametrize("flat", [False, True])
def test_a_module_or_its_state_dict_can_be_saved_alone(tmp_path, flat):
    model = network()
    tk.save(tmp_path / "one", model.state_dict() if flat else model)
    stored = tk.read(tmp_path / "one")
    assert_same(by_key(stored.get("model", stored)), contents(model))


def test_what_was_read_is_independent_of_the_files(tmp_path):
    tk.save(tmp_path / "one", {"weights": torch.ones(5000)})
    first, second = tk.read(tmp_path / "one"), tk.read(tmp_path / "one")
    first["weights"].zero_()
    assert tk.read(tmp_path / "one")["weights"].eq(1).all()
    flip_bit(tmp_path / "one" / "weights.safetensors")
    assert second["weights"].eq(1).all()


@pytest.mark.parametrize("occupant", ["checkpoint", "file", "folder"])
def test_a_path_that_holds_anything_is_refused(tmp_path, occupant):
    path = tmp_path / "one"
    if occupant == "checkpoint":
        tk.save(path, {"n": 1})
    elif occupant == "file":
        path.write_text("mine")
    else:
        path.mkdir()
        (path / "notes.txt").write_text("mine")
    before = files_in(tmp_path)
    with pytest.raises(tk.UsageError, match="one"):
        tk.save(path, {"n": 2})
    assert files_in(tmp_path) == before


def test_an_empty_directory_can_be_saved_into(tmp_path):
    tk.save(tmp_path, {"n": 1})
    assert tk.read(tmp_path) == {"n": 1}


@pytest.mark.parametrize("state", [{}, {"fn": print}, {"weights": torch.empty(1, device="meta")}], ids=list)
def test_a_refused_state_leaves_no_files(tmp_path, state):
    with pytest.raises(tk.UnsupportedError):
        tk.save(tmp_path / "one", state)
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize("name", ["", "absent"])
def test_reading_where_no_checkpoint_is_names_the_path(tmp_path, name):
    with pytest.raises(tk.NotFoundError, match=tmp_path.name):
        tk.read(tmp_path / name)


def test_any_entry_name_is_stored_inside_the_checkpoint(tmp_path):
    names = ["a/b", "a%2Fb", "../up", "..", "Model", "model", "manifest", "雪 1", "a:b*", "x" * 300, "__metadata__"]
    state = {name: torch.randn(2) for name in names}
    tk.save(tmp_path / "one", state)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.parent for path in files} == {tmp_path / "one"}
    assert len({path.name.casefold() for path in files}) == len(files)
    assert_same(tk.read(tmp_path / "one"), state)


def test_a_copied_checkpoint_stands_alone(tmp_path, run):
    state = training()
    train(state)
    shutil.copytree(save_once(run, state, step=5), tmp_path / "copy")
    shutil.rmtree(run)
    outcome = resume_elsewhere(tmp_path / "other", training, tmp_path / "copy")
    assert outcome.step == 5
    assert_same(outcome.state, contents(state))


def test_a_checkpoint_holds_a_manifest_and_the_files_of_each_entry(run):
    path = save_once(run, {"model": network(), "notes": {"n": 1}})
    assert {file.name for file in path.iterdir()} - {"rng.safetensors"} == {
        *("manifest.json", "model.index.json", "model.safetensors", "notes.index.json", "rng.index.json")
    }
    assert {file.name for file in run.iterdir()} - {".lock"} == {path.name}
