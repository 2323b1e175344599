"""`ls` over several runs."""

import subprocess
import sys

import pytest

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.runs import marked, save_steps
from torchkeep.manifest import manifest


def train(directory, config, losses):
    keep = [tk.Last(1), tk.Best("loss", mode="min")]
    with tk.Checkpointer(directory, marked(), keep=keep, config=config) as ckpt:
        for step, loss in enumerate(losses, 1):
            ckpt.save(10 * step, metrics={"loss": loss})


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("sweep/run-10/checkpoints", {"lr": 0.1, "net": {"width": 8, "depth": 2}, "seed": 0}, [3, 2, 4])
    train("sweep/run-2", {"lr": 0.2, "net": {"width": 8, "depth": 3}, "seed": 0, "tag": "[red]\x1b[2J"}, [5, 1])
    (tmp_path / "sweep" / "notes.txt").write_text("no run")
    return tmp_path / "sweep"


def test_a_folder_of_runs_gets_a_row_for_each_with_the_values_that_differ(sweep):
    status, out, _ = torchkeep("ls", "sweep")
    heading, *rows = [line.split() for line in out.splitlines()]
    assert (status, heading) == (0, ["run", "step", "age", "size", "best", "loss", "at", "lr", "net.depth", "tag"])
    assert [row[:2] + row[6:] for row in rows] == [
        ["sweep/run-2", "20", "1", "20", "0.2", "3", r"[red]\x1b[2J"],
        ["sweep/run-10", "30", "2", "20", "0.1", "2"],
    ]


def test_the_json_has_all_of_it_with_reports_and_rewinds(sweep):
    tk.report(sweep / "run-10", 30, {"loss": 0.5})
    save_steps(sweep / "run-2", [30])
    tk.rewind(sweep / "run-2", 20)
    listed = torchkeep("ls", "sweep/run-10", "sweep/run-2/", "--plot", "loss", "--json").json
    assert (listed["differing"], listed["errors"]) == (["lr", "net.depth", "tag"], [])
    first, second = listed["runs"]
    assert first["best"] == {"metric": "loss", "mode": "min", "value": 0.5, "step": 30}
    assert first["history"] == [[10, 3], [20, 2], [30, 0.5]]
    assert first["config"] == {"lr": 0.1, "net.width": 8, "net.depth": 2, "seed": 0}
    assert first["size"] == sum(row["size"] for row in torchkeep("ls", first["path"], "--json").json["checkpoints"])
    assert (second["name"], second["step"], second["checkpoints"]) == ("sweep/run-2", 20, 2)


def test_the_curves_share_a_scale_and_each_ends_in_its_letter(sweep):
    lines = torchkeep("ls", "sweep", "--plot", "loss").out.splitlines()
    chart = [line for line in lines if "│" in line]
    assert (chart[0].split()[0], chart[-1].split()[0]) == ("5", "1")
    assert (chart[-1][-1], chart[2][-1]) == ("a", "b")
    assert [line.split()[:3] for line in lines[-2:]] == [["a", "sweep/run-2", "1"], ["b", "sweep/run-10", "4"]]
    status, _, err = torchkeep("ls", "sweep", "--plot", "lsos")
    assert (status, "They have loss." in err) == (2, True)


def test_what_is_no_run_is_left_out_with_a_warning(sweep):
    status, out, err = torchkeep("ls", *sorted(sweep.iterdir()), "--json")
    assert (status, out.count('"name"'), err.count("Warning"), "notes.txt" in err) == (0, 2, 1, True)
    assert torchkeep("ls", "absent", "sweep/notes.txt").status == 2


def test_a_run_that_is_damaged_or_unreadable_does_not_hide_the_others(sweep, monkeypatch):
    (tk.find(sweep / "run-10").path / "weights.safetensors").unlink()
    outcome = torchkeep("ls", "sweep", "--json")
    assert outcome.status == 1
    assert [(run["step"], len(run["damaged"])) for run in outcome.json["runs"]] == [(20, 0), (20, 1)]

    save_steps(sweep / "run-2", [30])
    tk.rewind(sweep / "run-2", 20)
    monkeypatch.setattr(manifest, "FEATURES", frozenset())
    status, out, _ = torchkeep("ls", "sweep")
    assert (status, "Upgrade torchkeep" in out, "sweep/run-10" in out) == (2, True, True)


def test_runs_in_a_bucket_with_no_config_and_no_rule(tmp_path):
    for name in "ab":
        save_steps(f"memory://{tmp_path.name}/sweep/{name}", [1])
    status, out, _ = torchkeep("ls", f"memory://{tmp_path.name}/sweep")
    assert (status, [line.split()[0][-3:] for line in out.splitlines()]) == (0, ["run", "p/a", "p/b"])


def test_it_imports_no_torch(sweep):
    command = [sys.executable, "-X", "importtime", "-m", "torchkeep", "ls", "sweep", "--plot", "loss"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "numpy", "fsspec"}
