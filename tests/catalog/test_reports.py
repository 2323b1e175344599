"""Scoring checkpoints after they are saved: `report`, `watch` and `Best(pending=)`."""

import json
import logging
import math
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.ranks import on_ranks
from tests.runs import collected_warnings, files_in, flip_bit, mark, marked, save_steps, steps_in
from tests.training.test_living_together import hold_commits
from torchkeep.storage.local import LocalStore

KEEP = [tk.Last(1), tk.Best("acc", mode="max", pending=3)]


def scores_in(directory, **options):
    return {info.step: info.metrics.get("acc") for info in tk.checkpoints(directory, **options)}


def report_all(directory, scores):
    for step, score in scores.items():
        tk.report(directory, step, {"acc": score})


@pytest.fixture(params=["disk", "bucket"])
def anywhere(request, run, tmp_path):
    return run if request.param == "disk" else f"memory://{tmp_path.name}/run"


def test_a_report_changes_no_checkpoint_and_everything_sees_it(run, tmp_path):
    save_steps(run, [1, 2, 3], keep=KEEP)
    before = files_in(run)
    report_all(run, {1: 0.5, 2: torch.tensor(0.75), 3: 0.25})
    assert {name: data for name, data in files_in(run).items() if not name.startswith("reports/")} == before

    assert (tk.find(run, "best").step, tk.find(run, "best").metrics) == (2, {"acc": 0.75})
    assert [row["metrics"]["acc"] for row in torchkeep("ls", run, "--json").json["checkpoints"]] == [0.5, 0.75, 0.25]
    with tk.Checkpointer(run, marked(), keep=KEEP) as ckpt:
        assert ckpt.best("acc", mode="max")[:2] == (0.75, 2)
        assert ckpt.resume("best").metrics == {"acc": 0.75}
    assert (
        torchkeep("prune", run, "--best", "acc:max:2", "--dry-run", "--json").json["checkpoints"][0]["action"] == "keep"
    )
    assert torchkeep("prune", run).status == 0
    assert steps_in(run) == [2, 3]
    assert torchkeep("ls", run, "--plot", "acc", "--json").json["history"] == [[1, 0.5], [2, 0.75], [3, 0.25]]


def test_average_takes_the_best_by_their_reports(run, tmp_path):
    model = torch.nn.Linear(1, 1, bias=False)
    with tk.Checkpointer(run, {"model": model}, keep=KEEP) as ckpt:
        for step in (1, 2, 3):
            torch.nn.init.constant_(model.weight, 2**step)
            ckpt.save(step)
    report_all(run, {1: 0.9, 2: 0.1, 3: 0.8})
    assert tk.read(tk.average(run, tmp_path / "mean.pt", best=2))["weight"].item() == 5


def test_the_newest_unscored_stay_and_go_at_a_save_after_their_score(anywhere, caplog):
    with tk.Checkpointer(anywhere, marked(), keep=KEEP, background=False) as ckpt:
        with caplog.at_level(logging.WARNING):
            for step in range(1, 6):
                ckpt.save(step)
        assert steps_in(anywhere) == [3, 4, 5]
        assert caplog.text.count("pruned before it has a score for 'acc'") == 1
        report_all(anywhere, {3: 0.9, 4: math.nan})
        assert steps_in(anywhere) == [3, 4, 5]
        ckpt.save(6)
        assert scores_in(anywhere) == {3: 0.9, 5: None, 6: None}
        tk.report(anywhere, 5, {"acc": 0.95})
        assert ckpt.best("acc", mode="max")[:2] == (0.95, 5)
        ckpt.save(7)
        assert steps_in(anywhere) == [5, 6, 7]
        assert ckpt.best("acc", mode="min")[:2] == (0.9, 3)


def test_a_pending_checkpoint_is_thinned_only_once_it_is_scored_and_keeps_its_score(run):
    keep = [tk.Best("acc", mode="max", entries=["weights"], pending=2)]
    save_steps(run, [1, 2], keep=keep)
    assert tk.find(run, 1).complete
    tk.report(run, 1, {"acc": 0.5})
    save_steps(run, [3], keep=keep)
    assert (tk.find(run, "best").entries, tk.find(run, "best").metrics) == (("weights",), {"acc": 0.5})


def test_a_later_value_replaces_an_earlier_one_and_other_metrics_stay(anywhere):
    with tk.Checkpointer(anywhere, marked()) as ckpt:
        ckpt.save(1, metrics={"loss": 3, "acc": 0.1})
    for value in (9, 8, 7, 6, 5):
        tk.report(anywhere, 1, {"acc": value, "task": {str(value): math.inf}})
    assert tk.find(anywhere).metrics == {"loss": 3, "acc": 5} | {f"task/{value}": math.inf for value in range(5, 10)}


def test_the_trainer_reports_on_the_step_that_it_is_still_writing(tmp_path, monkeypatch):
    may_commit = hold_commits(monkeypatch)
    with tk.Checkpointer(tmp_path / "checkpoints", marked(), keep=[tk.Best("acc", mode="max")]) as ckpt:
        ckpt.save(1)
        threading.Timer(0.1, may_commit.set).start()
        tk.report(tmp_path, 1, {"acc": 0.5})
    assert scores_in(tmp_path) == {1: 0.5}


def test_maybe_save_knows_what_a_reported_best_has_scored(run):
    save_steps(run, [1])
    tk.report(run, 1, {"acc": 0.5})
    with tk.Checkpointer(run, marked(), keep=[tk.Best("acc", mode="max")]) as ckpt:
        ckpt.resume()
        assert [ckpt.maybe_save(step, metrics={"acc": acc}) for step, acc in [(2, 0.4), (3, 0.6)]] == [False, True]


def test_a_step_that_is_trained_again_does_not_inherit_a_report(run):
    save_steps(run, [1, 2], keep=KEEP)
    report_all(run, {1: 0.1, 2: 0.9})
    old = tk.find(run)
    tk.rewind(run, 1)
    with tk.Checkpointer(run, marked(), keep=KEEP) as ckpt:
        ckpt.resume()
        ckpt.save(2)
        ckpt.wait()
        assert ckpt.best("acc", mode="max").value == 0.1
    assert scores_in(run) == {1: 0.1, 2: None}
    assert torchkeep("ls", run, "--plot", "acc", "--json").json["history"] == [[1, 0.1]]
    tk.rewind(run, old)
    assert scores_in(run) == {1: 0.1, 2: 0.9}


def test_a_score_goes_to_the_checkpoint_that_was_watched_though_its_step_is_trained_again_meanwhile(run):
    save_steps(run, [1, 2])
    for number, checkpoint in enumerate(tk.watch(run, timeout=0)):
        if number == 1:
            save_steps(run, [2], 1)
        tk.report(run, checkpoint.step, {"acc": number})
        if number == 1:
            assert scores_in(run) == {1: 0, 2: None}
    everything = tk.checkpoints(run, abandoned=True)
    assert [(info.abandoned, info.metrics["acc"]) for info in everything] == [(False, 0), (True, 1), (False, 2)]


def test_a_score_that_comes_after_its_checkpoint_was_pruned_is_recorded(run):
    save_steps(run, [1])
    for checkpoint in tk.watch(run, timeout=0):
        if checkpoint.step == 1:
            save_steps(run, [2, 3], keep=[tk.Last(1)])
        tk.report(run, checkpoint.step, {"acc": checkpoint.step})
    assert torchkeep("ls", run, "--plot", "acc", "--json").json["history"] == [[1, 1], [3, 3]]
    with pytest.raises(tk.NotFoundError, match=r"no checkpoint at step 1.*It has steps 3.*pending="):
        tk.report(run, 1, {"acc": 0})


@pytest.mark.parametrize(("value", "metrics", "expected"), [(1, {}, 0.5), (1, {"acc": 0.7}, 0.7), (2, {}, None)])
def test_saving_a_step_again_keeps_its_reports_if_the_tensors_are_the_same(run, value, metrics, expected):
    save_steps(run, [1])
    tk.report(run, 1, {"acc": 0.5})
    state = marked()
    with tk.Checkpointer(run, state) as ckpt:
        ckpt.resume()
        torch.rand(1)
        mark(state, value)
        ckpt.save(1, metrics=metrics)
    assert scores_in(run) == {1: expected}


def test_reports_travel_with_sync_also_when_the_checkpoints_are_there_already(anywhere, tmp_path):
    save_steps(anywhere, [1, 2])
    tk.report(anywhere, 1, {"acc": 0.5})
    tk.sync(anywhere, tmp_path / "copy")
    tk.report(anywhere, 2, {"acc": 0.6})
    assert tk.sync(anywhere, tmp_path / "copy") == []
    assert scores_in(tmp_path / "copy") == {1: 0.5, 2: 0.6}


def test_reports_go_to_the_mirror_and_come_back_from_it(anywhere, tmp_path):
    mirror, directory = anywhere, tmp_path / "directory"
    save_steps(directory, [1, 2, 3], keep=KEEP, mirror=mirror)
    report_all(mirror, {1: 0.9, 2: 0.1})
    with tk.Checkpointer(directory, marked(), keep=KEEP, mirror=mirror) as ckpt:
        ckpt.resume()
        ckpt.save(4)
        ckpt.wait()
        tk.report(directory, 4, {"acc": 0.4})  # after the last save
    assert scores_in(directory) == scores_in(mirror) == {1: 0.9, 3: None, 4: 0.4}
    with tk.Checkpointer(tmp_path / "new machine", marked(), keep=KEEP, mirror=mirror) as ckpt:
        assert ckpt.resume().metrics == {"acc": 0.4}
        assert ckpt.best("acc", mode="max").step == tk.find(tmp_path / "new machine", "best").step == 1


def test_a_live_job_fetches_what_is_reported_to_its_mirror(run, tmp_path):
    mirror = tmp_path / "mirror"
    with tk.Checkpointer(run, marked(), keep=KEEP, mirror=mirror) as ckpt:
        ckpt.save(1)
        tk.report(mirror, next(tk.watch(mirror, timeout=60)), {"acc": 0.9})
        ckpt.save(2)
    assert scores_in(run) == {1: 0.9, 2: None}


def test_a_checkpoint_with_a_damaged_report_stays_and_the_file_is_named(run, tmp_path):
    save_steps(run, [1, 2], keep=KEEP)
    report_all(run, {1: 0.1, 2: 0.9})
    (damaged,) = run.glob("reports/step-00000002-*")
    flip_bit(damaged, -10)
    save_steps(run, [3, 4, 5, 6], keep=KEEP, mirror=tmp_path / "mirror")
    with collected_warnings() as warnings:
        assert steps_in(run) == [1, 2, 4, 5, 6]
        assert tk.find(run, "best").step == 1
    assert [str(damaged) in warning for warning in warnings] == [True, True]
    listed = torchkeep("ls", run)
    assert (listed.status, damaged.name in listed.out, "an unreadable report" in listed.out) == (1, True, True)
    with pytest.raises(tk.DamagedError, match=damaged.name):
        tk.sync(run, tmp_path / "copy")


def test_reports_that_cannot_be_listed_stop_pruning_and_not_training(run, monkeypatch, caplog):
    save_steps(run, [1, 2])
    report_all(run, {1: 0.9, 2: 0.1})
    sizes = LocalStore.sizes

    def refusing(store, folder=""):
        if folder == "reports":
            raise tk.StorageError("Cannot list the reports.")
        return sizes(store, folder)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "sizes", refusing)
        save_steps(run, [3], keep=[tk.Best("acc", mode="max", pending=1)])
    assert steps_in(run) == [1, 2, 3]
    assert "Cannot list the reports. A checkpoint is not pruned" in caplog.text


def test_other_peoples_files_among_the_reports_are_passed_over(run, tmp_path):
    save_steps(run, [1])
    tk.report(run, 1, {"acc": 1})
    (run / "reports" / "summary.json").write_text("{")
    tk.sync(run, tmp_path / "copy")
    assert scores_in(run) == scores_in(tmp_path / "copy") == {1: 1}


def test_bad_arguments_are_refused_and_write_nothing(run, tmp_path):
    save_steps(run, [1])
    save_steps(tmp_path / "other", [1])
    before = files_in(tmp_path)
    for step, metrics in [("1", {"a": 1}), (-1, {"a": 1}), (1, {}), (1, 0.5), (1, {"a": "high"}), (1, {"a": [1, 2]})]:
        with pytest.raises(tk.UsageError):
            tk.report(run, step, metrics)
    for directory, step in [(tmp_path / "absent", 1), (run, 2), (run, tk.find(tmp_path / "other"))]:
        with pytest.raises(tk.NotFoundError):
            tk.report(directory, step, {"a": 1})
    for pending in (-1, 1.5, True, None):
        with pytest.raises(tk.UsageError, match="pending"):
            tk.Best("acc", mode="max", pending=pending)
    for directory, timeout in [(run, -1), (run, "1"), (run, math.nan), (tk.find(run).path, 0)]:
        with pytest.raises(tk.UsageError):
            tk.watch(directory, timeout=timeout)
    assert files_in(tmp_path) == before
    assert not (tmp_path / "absent").exists()


def test_pending_is_stored_only_where_it_is_used(run):
    """The first release deletes nothing under a rule with a field that it does not know."""
    save_steps(run, [1], keep=[tk.Best("acc", mode="max", pending=2)])
    tk.report(run, 1, {"acc": 1})
    save_steps(run, [2], keep=[tk.Best("acc", mode="max")])
    rules = [json.loads((info.path / "manifest.json").read_bytes())["keep"][0] for info in tk.checkpoints(run)]
    assert [rule.get("pending", "absent") for rule in rules] == [2, "absent"]


def test_watch_waits_for_a_workspace_to_start_and_then_yields_each_checkpoint_once(tmp_path):
    keep = [tk.Last(1), tk.Every(1, entries=["weights"])]
    watcher = tk.watch(tmp_path / "a", timeout=timedelta(seconds=60))
    trainer = threading.Timer(0.1, save_steps, [tmp_path / "a" / "checkpoints", [1]])
    trainer.start()
    assert next(watcher).step == 1
    trainer.join()
    save_steps(tmp_path / "a", [2, 3], keep=keep)
    assert [next(watcher).step, next(watcher).step] == [2, 3]
    assert list(tk.watch(tmp_path / "absent", timeout=0.1)) == []


def test_watch_passes_over_what_is_damaged_or_abandoned(run):
    save_steps(run, [1, 2, 3, 4])
    tk.rewind(run, 3)
    first, second, _ = tk.checkpoints(run)
    (first.path / "manifest.json").write_text("")
    (second.path / "weights.safetensors").unlink()
    with collected_warnings() as warnings:
        assert [info.step for info in tk.watch(run, timeout=0.1)] == [3]
    assert len(warnings) == 2


def test_a_checkpoint_that_is_half_deleted_is_not_found_by_its_evaluator(run):
    with tk.Checkpointer(run, {"model": torch.nn.Linear(2, 2)}) as ckpt:
        ckpt.save(1)
    (checkpoint,) = tk.watch(run, timeout=0)
    (checkpoint.path / ".unfinished").touch()
    for name in ("manifest.json", "rng.index.json", "model.index.json", "rng.safetensors", "model.safetensors"):
        (checkpoint.path / name).unlink()
        with pytest.raises(tk.NotFoundError):
            tk.load_weights(torch.nn.Linear(2, 2), checkpoint)


def test_watching_reporting_and_rewinding_import_no_torch(run):
    save_steps(run, [1, 2])
    script = (
        "import sys, torchkeep as tk\n"
        "for each in tk.watch(sys.argv[1], timeout=0): tk.report(sys.argv[1], each.step, {'acc': 1})\n"
        "tk.rewind(sys.argv[1], 1)\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", script, run], check=True)
    assert scores_in(run) == {1: 1}


def _report_between_saves(run):
    seen = []
    with tk.Checkpointer(run, marked(), keep=KEEP) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        if dist.get_rank() == 1:
            tk.report(run, 1, {"acc": 0.5})
        seen.append(ckpt.best("acc", mode="max"))
        dist.barrier()
        ckpt.save(2)
        ckpt.wait()
        seen.append(tuple(ckpt.best("acc", mode="max")))
        seen.append(ckpt.resume(1).metrics)
    return seen


@pytest.mark.slow
def test_all_ranks_learn_of_a_report_at_the_same_call(run):
    assert on_ranks(2, _report_between_saves, run) == [[None, (0.5, 1, None), {"acc": 0.5}]] * 2
