"""`rewind`, and the warning on resuming parameters that are not finite."""

import json
import math
import shutil
import uuid

import pytest
import torch

import torchkeep as tk
from tests.catalog.test_divergence import Cluster
from tests.cli.commands import torchkeep
from tests.runs import collected_warnings, files_in, flip_bit, marked, save_steps, steps_in
from torchkeep.manifest import manifest


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


@pytest.mark.parametrize("kind", ["disk", "bucket"])
def test_it_takes_effect_once_and_can_be_undone(run, tmp_path, kind):
    run = run if kind == "disk" else f"memory://{tmp_path.name}/run"
    save_steps(run, [10, 20, 30, 40])
    assert tk.rewind(run, 20) == tk.find(run)
    assert (steps_in(run), steps_in(run, abandoned=True)) == ([10, 20], [10, 20, 30, 40])
    assert tk.read(run)["notes"]["mark"] == save_steps(run, []) == save_steps(run, [25]) == 20
    assert save_steps(run, []) == 25

    tk.rewind(run, 40)
    assert steps_in(run) == [10, 20, 30, 40]
    tk.rewind(run, 10)
    tk.rewind(run, 25)
    assert save_steps(run, [26]) == 25
    assert steps_in(run) == [10, 20, 25, 26]


def test_no_checkpoint_changes_and_a_second_call_adds_nothing(run):
    save_steps(run, [10, 20])
    before = files_in(run)
    tk.rewind(run, 20)
    assert files_in(run) == before
    tk.rewind(run, 10)
    after = files_in(run)
    assert before.items() < after.items() and len(after) == len(before) + 1
    tk.rewind(run, 10)
    assert files_in(run) == after


def test_a_release_without_rewinds_refuses_the_run_until_its_next_save(run, tmp_path, monkeypatch):
    places = [run, tmp_path / "mirror", tmp_path / "copy"]
    save_steps(run, [10, 20], mirror=places[1])
    tk.rewind(run, 10)
    tk.sync(run, places[2])
    assert [steps_in(place) for place in places] == [[10]] * 3
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FEATURES", frozenset())
        for place in places:
            with pytest.raises(tk.UnsupportedError, match="needs rewind"):
                tk.find(place)
    save_steps(run, [11], mirror=places[1])
    tk.sync(run, places[2])
    monkeypatch.setattr(manifest, "FEATURES", frozenset())
    assert [steps_in(place) for place in places] == [[10, 11]] * 3


def test_prune_keeps_what_the_run_was_rewound_to(run):
    save_steps(run, [10, 20, 30])
    tk.rewind(run, 20)
    assert torchkeep("prune", run, "--last", 1).status == torchkeep("verify", run).status == 0
    assert steps_in(run, abandoned=True) == [20, 30]
    assert torchkeep("prune", run, "--abandoned").status == 0
    assert save_steps(run, [21]) == 20


def test_the_mirror_is_rewound_at_once_and_every_machine_follows(cluster):
    cluster.job("b", [10, 20, 30])
    cluster.job("a", [])
    cluster.job("b", [])
    tk.rewind(cluster.root / "b", 20)
    assert steps_in(cluster.mirror) == [10, 20]
    assert [cluster.job(machine) for machine in ("new", "a", "b")] == [(20, [])] * 3
    cluster.job("a", [21])
    assert cluster.job("b")[0] == 21


def test_a_step_that_only_one_place_has_is_copied_to_the_other(cluster):
    cluster.job("a", [10, 20, 30])
    cluster.job("b", [40])
    tk.rewind(cluster.root / "b", 20)
    assert steps_in(cluster.root / "b") == [20]
    shutil.rmtree(tk.find(cluster.mirror, 30).path)
    tk.rewind(cluster.root / "b", 30)
    assert tk.find(cluster.mirror).step == 30


def test_a_mirror_that_is_away_gets_a_warning_and_then_the_rewind_from_the_next_job(cluster):
    cluster.job("a", [10, 20, 30])
    (cluster.root / "mount").rename(cluster.root / "away")
    with pytest.warns(tk.TorchkeepWarning, match="mirror does not know of this rewind"):
        tk.rewind(cluster.root / "a", 20)
    (cluster.root / "away").rename(cluster.root / "mount")
    assert cluster.job("a") == cluster.job("new") == (20, [])


def test_a_rewind_of_the_mirror_itself_holds_for_the_directory(cluster):
    cluster.job("a", [10, 20, 30])
    tk.rewind(cluster.mirror, 10)
    assert cluster.job("a") == cluster.job("a", [11]) == (10, [])
    assert steps_in(cluster.mirror) == [10, 11]


def test_it_wins_over_a_machine_that_went_on_from_an_abandoned_step(cluster):
    cluster.job("a", [10, 20, 30])
    cluster.job("b", [])
    cluster.job_in_an_outage("b", [1000])
    tk.rewind(cluster.root / "a", 20)
    step, (warning,) = cluster.job("b")
    assert (step, "deliberately rewound" in warning) == (20, True)
    cluster.job("a", [21])
    assert cluster.job("b")[0] == 21


def test_rewinding_a_copy_leaves_the_originals_mirror_alone(cluster):
    cluster.job("a", [10, 20])
    shutil.copytree(cluster.root / "a", cluster.root / "copy")
    with pytest.warns(tk.TorchkeepWarning, match="is left alone"):
        tk.rewind(cluster.root / "copy", 10)
    assert (steps_in(cluster.root / "copy"), steps_in(cluster.mirror)) == ([10], [10, 20])


def test_a_copy_at_the_same_path_leaves_the_originals_mirror_alone_too(cluster):
    cluster.job("a", [10, 20])
    shutil.copytree((cluster.root / "a").rename(cluster.root / "on another machine"), cluster.root / "a")
    before = files_in(cluster.root / "mount")
    for _ in range(2):  # the first one's record must not vouch for the copy
        with pytest.warns(tk.TorchkeepWarning, match="is left alone"):
            tk.rewind(cluster.root / "a", 10)
    assert files_in(cluster.root / "mount") == before

    tk.rewind(cluster.mirror, 10)  # as the message advises
    assert cluster.job("new") == cluster.job("a", [11]) == (10, [])


def test_a_rewind_to_the_newest_step_in_sight_holds_against_a_place_that_is_further(cluster):
    cluster.job("a", [10, 20, 30])
    shutil.rmtree(tk.find(cluster.mirror, 30).path)  # as if that upload had not ended
    tk.rewind(cluster.mirror, 20)
    step, (warning,) = cluster.job("a", [21])
    assert (step, "deliberately rewound" in warning) == (20, True)
    assert cluster.job("new") == (21, [])


def test_a_mirror_that_looks_empty_gets_a_warning(cluster):
    cluster.job("a", [10, 20])
    (cluster.root / "mount").rename(cluster.root / "away")
    (cluster.root / "mount").mkdir()
    with pytest.warns(tk.TorchkeepWarning, match="holds no checkpoint of this run. So the mirror does not know"):
        tk.rewind(cluster.root / "a", 10)


def test_steps_in_the_spare_count(run, tmp_path):
    spare = tmp_path / "spare"
    save_steps(run, [10, 20, 30], spare=spare)
    spare.mkdir()
    for step in (30, 20):
        shutil.move(tk.find(run, step).path, spare)
    tk.rewind(run, 10)
    assert save_steps(run, [], spare=spare) == 10
    tk.rewind(run, 20)
    assert save_steps(run, [], spare=spare) == 20


@pytest.mark.parametrize(("steps", "resumed"), [([10, 20, 30], 10), ([20, 30], 30)])
def test_if_its_checkpoint_goes_the_resume_says_so(run, steps, resumed):
    save_steps(run, steps)
    shutil.rmtree(tk.rewind(run, 20).path)
    with pytest.warns(tk.TorchkeepWarning, match="rewound to step 20, whose checkpoint is gone"):
        assert save_steps(run, []) == resumed


def test_if_its_checkpoint_has_rotted_the_resume_falls_back_and_not_forward(run):
    save_steps(run, [10, 20, 30])
    flip_bit(tk.rewind(run, 20).path / "weights.safetensors")
    with pytest.warns(tk.TorchkeepWarning, match="damaged"):
        assert save_steps(run, [11]) == 10
    assert steps_in(run) == [10, 11]


def test_what_cannot_be_gone_on_from_is_refused_and_nothing_changes(run, tmp_path):
    save_steps(run, [10, 20, 30], keep=[tk.Last(2), tk.Every(10, entries=["notes"])])
    save_steps(tmp_path / "other", [10])
    (tk.find(run, 20).path / "weights.safetensors").unlink()
    before = files_in(tmp_path)
    refusals = [
        (run, 10, tk.UsageError, "thinned"),
        (run, 20, tk.DamagedError, "missing"),
        (run, 15, tk.NotFoundError, "It has steps 30, 20, 10"),
        (run, tk.find(tmp_path / "other"), tk.NotFoundError, "is not rewound"),
        (run, "20", tk.UsageError, "whole number"),
        (tmp_path / "absent", 10, tk.NotFoundError, "no run"),
    ]
    for directory, step, error, words in refusals:
        with pytest.raises(error, match=words):
            tk.rewind(directory, step)
    assert files_in(tmp_path) == before
    assert not (tmp_path / "absent").exists()


def test_the_command_says_how_to_undo_it(tmp_path):
    save_steps(tmp_path / "checkpoints", [10, 20, 30])
    status, out, _ = torchkeep("rewind", tmp_path, 10)
    assert (status, "Abandoned steps 20, 30" in out) == (0, True)
    assert "Rewound to step 10" in torchkeep("ls", tmp_path).out
    (record,) = [path for path in tmp_path.glob("*/*/manifest.json") if json.loads(path.read_bytes())["requires"]]
    with pytest.raises(tk.NotFoundError, match="is no checkpoint"):
        tk.read(record.parent)

    save_steps(tmp_path, [30])
    undone = torchkeep("rewind", tmp_path, out.split()[-1], "--json").json
    assert undone == {"step": 30, "path": out.split()[-1], "abandoned": [30]}
    assert steps_in(tmp_path) == [10, 20, 30]
    assert [torchkeep("rewind", tmp_path, step).status for step in (15, "best", "soon")] == [2, 2, 2]


def diverge(run, weights, **options):
    model = torch.nn.Linear(1, 1)
    with collected_warnings(), tk.Checkpointer(run, {"model": model}, **options) as ckpt:
        for step, weight in enumerate(weights, 1):
            torch.nn.init.constant_(model.weight, weight)
            ckpt.save(step)


def warnings_of_a_resume(run, **options):
    with collected_warnings() as warnings, tk.Checkpointer(run, {"model": torch.nn.Linear(1, 1)}) as ckpt:
        ckpt.resume(**options)
    return warnings


def test_a_resume_from_nan_names_the_last_finite_checkpoint(run, tmp_path):
    diverge(run, [1, 2, math.inf, math.nan], keep=[tk.Last(1)])
    (warning,) = warnings_of_a_resume(run)
    assert "NaN" in warning and warning.endswith(f"torchkeep rewind {run} 2")
    (warning,) = warnings_of_a_resume(tmp_path / "new", initial=run)
    assert str(tk.find(run, 2).path) in warning
    tk.rewind(run, 2)
    assert warnings_of_a_resume(run) == []


def test_on_a_new_machine_the_advice_names_the_mirror_that_has_the_finite_checkpoint(run, tmp_path):
    mirror, state = tmp_path / "mirror", {"model": torch.nn.Linear(1, 1)}
    diverge(run, [1, math.nan], mirror=mirror)
    with tk.Checkpointer(tmp_path / "new", state, mirror=mirror) as ckpt, collected_warnings() as warnings:
        ckpt.resume()
    assert torchkeep(*warnings[0].split()[-3:]).status == 0
    with tk.Checkpointer(tmp_path / "new", state, mirror=mirror) as ckpt:
        assert ckpt.resume().step == 1


def test_a_resume_from_nan_says_if_there_is_no_finite_checkpoint(run):
    diverge(run, [math.nan])
    (warning,) = warnings_of_a_resume(run)
    assert "No finite checkpoint" in warning


def test_a_job_that_has_only_resumed_is_stopped_at_its_first_save(run):
    save_steps(run, [10, 20])
    with tk.Checkpointer(run, marked(), keep=[tk.Last(1)], background=False) as ckpt:
        ckpt.resume()
        tk.rewind(run, 10)
        with pytest.raises(tk.StorageError, match=r"rewound .* to step 10"):
            ckpt.save(30)
        assert ckpt.resume().step == 10
        ckpt.save(11)
    assert steps_in(run, abandoned=True) == [11, 20]


@pytest.mark.slow
def test_a_mirror_on_s3_is_rewound_with_the_same_options(run, tmp_path, s3):
    options = {"mirror": s3.url(uuid.uuid4().hex), "storage_options": s3.options}
    save_steps(run, [10, 20], **options)
    tk.rewind(run, 10, storage_options=s3.options)
    assert save_steps(tmp_path / "new machine", [], **options) == 10
