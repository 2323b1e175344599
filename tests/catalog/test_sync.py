import itertools
import os
import shutil
import signal

import pytest

import torchkeep as tk
from tests.processes import Died, in_new_process
from tests.runs import collected_warnings, files_in, flip_bit, mark, marked, resumed_mark, save_steps, steps_in
from tests.storage.operations import watch


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy"


def synced(source, destination):
    return sorted(info.step for info in tk.sync(source, destination))


def test_a_copy_has_the_same_bytes_and_goes_on_as_the_run_would(run, copy):
    state = marked()
    with tk.Checkpointer(run, state, keep=[tk.Last(2), tk.Best("loss", mode="min")]) as ckpt:
        for step in (1, 2, 3, 4):
            mark(state, step)
            ckpt.save(step, metrics={"loss": step})
    before = files_in(run)
    copied = tk.sync(run, copy)
    assert sorted(info.path for info in copied) == [info.path for info in tk.checkpoints(copy)]
    assert files_in(copy) == files_in(run) == before
    assert (resumed_mark(copy), resumed_mark(copy, "best")) == (4, 1)


def test_what_is_there_is_skipped_and_nothing_is_deleted(run, copy):
    save_steps(run, [1, 2])
    tk.sync(run, copy)
    (copy / "notes.txt").write_text("mine")
    written = {path: path.stat().st_mtime_ns for path in copy.glob("step-*/*")}
    assert synced(run, copy) == []
    save_steps(run, [3], keep=[tk.Last(2)])
    assert synced(run, copy) == [3]
    assert steps_in(copy) == [1, 2, 3]
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert (copy / "notes.txt").read_text() == "mine"


def test_a_tree_of_runs_keeps_its_paths(tmp_path, copy):
    runs = {"a/stage1/ckpt": [1, 2], "a/stage1/ema_ckpt": [2], "a/stage2/ckpt": [3], "b": [4]}
    for path, steps in runs.items():
        save_steps(tmp_path / "tree" / path, steps)
    (tmp_path / "tree" / "a" / "loop").symlink_to(tmp_path / "tree")
    assert len(tk.sync(tmp_path / "tree", copy)) == 5
    assert {path: steps_in(copy / path) for path in runs} == runs


def test_one_checkpoint_is_copied_alone(run, copy):
    save_steps(run, [1, 2])
    (copied,) = tk.sync(tk.find(run, 1).path, copy)
    assert tk.read(copied.path)["notes"] == tk.read(copy)["notes"] == {"mark": 1}
    assert synced(tk.find(run, 1).path, copy) == []


def test_a_rewind_stays_a_rewind(run, copy):
    save_steps(run, [1, 5, 6])
    tk.sync(run, copy)
    save_steps(run, [2], 1)
    assert synced(run, copy) == [2]
    assert (steps_in(copy), resumed_mark(copy)) == ([1, 2], 2)


@pytest.mark.parametrize("name", ["weights.safetensors", "manifest.json"])
def test_damage_is_not_copied_and_is_raised_after_the_rest(run, copy, name):
    save_steps(run, [1, 2, 3])
    damaged = tk.find(run, 2).path
    flip_bit(damaged / name, -20)
    with pytest.raises(tk.DamagedError, match=damaged.name):
        tk.sync(run, copy)
    assert steps_in(copy) == [1, 3]
    assert not (copy / damaged.name).exists()


@pytest.mark.parametrize("name", ["weights.safetensors", "manifest.json"])
def test_a_copy_that_was_cut_short_is_made_again(run, copy, name):
    save_steps(run, [1, 2])
    shutil.copytree(run, copy)
    os.truncate(tk.find(copy).path / name, 100)
    with collected_warnings():
        assert synced(run, copy) == [2]
    assert sorted(files_in(copy).values()) == sorted(files_in(run).values())


def test_a_damaged_source_never_costs_the_sound_copy(run, copy):
    save_steps(run, [1])
    tk.sync(run, copy)
    before = files_in(copy)
    flip_bit(tk.find(run).path / "weights.safetensors")
    assert synced(run, copy) == []
    assert files_in(copy) == before


def test_two_runs_are_not_mixed(run, copy):
    save_steps(run, [1])
    save_steps(copy, [2])
    before = files_in(copy)
    with pytest.raises(tk.UsageError, match=str(copy)):
        tk.sync(run, copy)
    assert files_in(copy) == before


def test_a_source_that_does_not_exist_is_an_error(run, copy):
    with pytest.raises(tk.NotFoundError, match=str(run)):
        tk.sync(run, copy)


def test_a_destination_inside_the_source_is_not_copied_into_itself(tmp_path, run):
    save_steps(run, [1])
    for _ in range(2):
        try:
            tk.sync(tmp_path, tmp_path / "backup")
        except tk.UsageError as error:
            assert "backup" in str(error)
    assert not (tmp_path / "backup" / "backup").exists()


def sync_and_die(run, copy, fatal):
    count = itertools.count()
    watch(copy, lambda *_: next(count) == fatal and os.kill(os.getpid(), signal.SIGKILL))
    tk.sync(run, copy)


@pytest.mark.slow
def test_a_killed_sync_lists_nothing_partial_and_the_next_finishes_it(tmp_path, run):
    save_steps(run, [1, 2])
    arrived = set()
    for fatal in itertools.count(0, 2):
        copy = tmp_path / str(fatal)
        try:
            in_new_process(sync_and_die, run, copy, fatal)
            break
        except Died:
            there = [tk.read(info.path)["notes"]["mark"] for info in tk.checkpoints(copy)]
        arrived.add(len(there))
        assert sorted(there + synced(run, copy)) == [1, 2]
        assert files_in(copy) == files_in(run)
    assert arrived >= {0, 1}
