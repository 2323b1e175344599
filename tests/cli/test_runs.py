"""The verbs that work on a run, `ls`, `prune` and `sync`, and what all verbs share."""

import subprocess
import sys

import pytest

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.runs import flip_bit, marked, save_steps, steps_in
from torchkeep.cli.app import VERBS

LOSSES = {10: 0.9, 20: 0.2, 30: 0.5, 40: 0.6, 50: 0.7}


def train(run, keep=None, metric="loss"):
    with tk.Checkpointer(run, marked(), keep=keep) as ckpt:
        for step, loss in LOSSES.items():
            ckpt.save(step, metrics={metric: loss})


def test_ls_says_why_each_checkpoint_is_kept(run):
    train(run, [tk.Last(1), tk.Best("loss", mode="min"), tk.Every(30, entries=["notes"])])
    (run / "step-00000060-abcd").mkdir()
    listed = torchkeep("ls", run, "--json").json
    assert [(row["step"], row["kept"], row["best"], row["complete"]) for row in listed["checkpoints"]] == [
        (20, ["best loss"], True, True),
        (30, ["every 30"], False, False),
        (50, ["last 1", "newest"], False, True),
    ]
    status, out, _ = torchkeep("ls", run)
    assert status == 0
    assert "every 30 (only notes)" in out and "Unfinished" in out and "\x1b" not in out


def test_an_empty_folder_in_an_object_store_is_no_unfinished_save(tmp_path):
    import fsspec

    url, files = f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    train(url)
    files.mkdir(f"{url}/step-00000060-abcd")
    files.pipe(f"{url}/step-00000070-abcd/model.safetensors", b"")
    assert [path.rpartition("/")[2] for path in torchkeep("ls", url, "--json").json["leftovers"]] == [
        "step-00000070-abcd"
    ]


def test_ls_shows_abandoned_and_damaged_checkpoints(run):
    train(run)
    save_steps(run, [35], 30)
    (tk.find(run, 10).path / "weights.safetensors").unlink()
    status, out, _ = torchkeep("ls", run)
    assert status == 1
    assert [line.split()[-1] for line in out.splitlines()[1:7]] == ["damaged", *["rules"] * 3, "abandoned", "abandoned"]


def test_a_plot_has_the_history_of_pruned_steps_and_marks_the_kept(run):
    train(run, [tk.Last(2)])
    assert dict(torchkeep("ls", run, "--plot", "loss", "--json").json["history"]) == LOSSES
    axis = next(line for line in torchkeep("ls", run, "--plot", "loss").out.splitlines() if "└" in line)
    assert axis.count("▲") == 2 and axis.endswith("▲")
    status, _, err = torchkeep("ls", run, "--plot", "lsos")
    assert (status, "It has loss." in err) == (2, True)


def test_markup_and_escape_codes_in_a_name_print_as_text(run):
    train(run, metric="[red]x\x1b[2J")
    assert r"[red]x\x1b[2J" in torchkeep("ls", run).out


def test_prune_gives_reasons_and_deletes_only_when_asked(run):
    train(run)
    rules = ["--last", 1, "--best", "loss:min:2"]
    planned = torchkeep("prune", run, *rules, "--dry-run", "--json").json["checkpoints"]
    assert [row["action"] for row in planned] == ["delete", "keep", "keep", "delete", "keep"]
    assert planned[1]["reasons"] == ["best 2 loss"]
    assert torchkeep("prune", run).status == 0
    assert torchkeep("prune", run, "--best", "lsos:min").status == 2
    assert steps_in(run) == list(LOSSES)
    assert torchkeep("prune", run, *rules).status == 0
    assert steps_in(run) == [20, 30, 50]


def test_abandoned_checkpoints_go_only_with_the_flag(run):
    train(run)
    save_steps(run, [35], 30)
    torchkeep("prune", run, "--last", 1)
    assert steps_in(run, abandoned=True) == [35, 40, 50]
    torchkeep("prune", run, "--abandoned")
    assert steps_in(run, abandoned=True) == [35]


def test_prune_keeps_all_if_the_newest_has_rotted(run):
    train(run)
    flip_bit(tk.find(run).path / "weights.safetensors")
    assert torchkeep("prune", run, "--last", 1).status == 1
    assert steps_in(run) == list(LOSSES)


def test_prune_is_safe_beside_a_live_run(run):
    with tk.Checkpointer(run, marked(), keep=[tk.Last(3)]) as ckpt:
        for step in range(1, 20):
            ckpt.save(step)
            assert step == 1 or torchkeep("prune", run, "--last", 1, "--abandoned").status == 0
    assert tk.find(run).step == 19


def test_sync_copies_a_run_once_or_one_checkpoint_of_it(run, tmp_path):
    train(run, [tk.Best("loss", mode="min")])
    assert [copy["step"] for copy in torchkeep("sync", run, tmp_path / "copy", "--json").json["copied"]] == [20, 50]
    assert "Nothing to copy" in torchkeep("sync", run, tmp_path / "copy").out
    torchkeep("sync", f"{run}@best", tmp_path / "best")
    assert tk.find(run, tmp_path / "best").step == 20


@pytest.mark.parametrize("verb", ["ls", "inspect", "verify", "prune"])
def test_a_bad_path_gets_one_message(tmp_path, verb):
    status, out, err = torchkeep(verb, tmp_path / "absent")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "absent" in err


@pytest.mark.parametrize("verb", VERBS)
def test_help_has_an_example(verb):
    assert f"torchkeep {verb} " in torchkeep(verb, "--help").out.partition("Example:")[2]


@pytest.mark.parametrize("words", [["--help"], ["ls", "{run}", "--plot", "loss"]])
def test_help_and_ls_import_no_torch(run, words):
    train(run)
    command = [sys.executable, "-X", "importtime", "-m", "torchkeep", *(word.format(run=run) for word in words)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "fsspec"}
