import ctypes
import os
import resource
import shutil
import sys

import pytest
import torch
import torch.distributed as dist

import torchkeep as tk
from tests.processes import in_new_process
from tests.ranks import on_ranks
from tests.runs import collected_warnings, files_in, flip_bit, mark, mark_of, marked, save_steps, steps_in
from tests.storage.operations import watch


@pytest.fixture
def spare(tmp_path):
    return tmp_path / "spare"


def limit_files_to(size):
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard if size is None else size, hard))


def _save_with_no_room(run, steps, full, options):
    """The limit is the whole process's, so it is lifted when a write turns to the spare."""
    if spare := options.get("spare"):
        watch(spare, lambda kind, _: kind == "create" and limit_files_to(None))
    state = marked()
    with collected_warnings() as messages, tk.Checkpointer(run, state, **options) as ckpt:
        ckpt.resume()
        for step in steps:
            mark(state, step)
            limit_files_to(4000 if step in full else None)
            ckpt.save(step, metrics={"loss": abs(step - 2)})
            ckpt.wait()
    return messages


def save_with_no_room(run, steps, full, **options):
    """Save each step; at those in `full` the kernel cuts the write short. Returns the warnings."""
    return in_new_process(_save_with_no_room, run, steps, full, options)


def resumed(run, *source, **options):
    state = marked()
    with tk.Checkpointer(run, state, **options) as ckpt:
        step = ckpt.resume(*source).step
    assert mark_of(state) == step
    return step


def folders_in(directory):
    return {path for path in directory.iterdir() if path.is_dir()}


@pytest.mark.parametrize("background", [True, False])
def test_a_failed_write_goes_to_the_spare_and_the_next_tries_the_directory_again(run, spare, background):
    (message,) = save_with_no_room(run, [1, 2, 3], {2}, spare=spare, background=background)
    assert all(str(part) in message for part in (run, spare, "File too large"))
    assert (steps_in(run), steps_in(spare)) == ([1, 3], [2])
    assert folders_in(run) == {info.path for info in tk.checkpoints(run)}
    assert [resumed(run, step, spare=spare) for step in (1, 2, 3)] == [1, 2, 3]


def test_the_next_resume_finds_what_the_spare_took(run, spare):
    save_with_no_room(run, [1, 2], {2}, spare=spare)
    assert resumed(run, spare=spare) == 2
    assert save_steps(run, [3], spare=spare) == 2
    assert steps_in(run) == [1, 3]


def test_without_a_spare_the_error_is_clear_and_the_old_checkpoints_are_intact(run):
    save_steps(run, [1])
    before = files_in(run)
    with pytest.raises(tk.StorageError, match="File too large") as caught:
        save_with_no_room(run, [2], {2}, keep=[tk.Last(1)])
    assert str(run) in str(caught.value)
    assert {name: data for name, data in files_in(run).items() if name != "metrics.jsonl"} == before
    assert resumed(run) == 1


def save_with_no_room_anywhere(run, spare):
    limit_files_to(4000)
    with collected_warnings():
        save_steps(run, [2], spare=spare, keep=[tk.Last(1)])


def test_if_the_spare_fails_too_the_error_names_both(run, spare):
    save_steps(run, [1])
    with pytest.raises(tk.StorageError, match="File too large") as caught:
        in_new_process(save_with_no_room_anywhere, run, spare)
    assert str(run) in str(caught.value) and str(spare) in str(caught.value)
    assert folders_in(spare) == set()
    assert resumed(run, spare=spare) == 1


def test_retention_sees_both_places_as_one_run(run, spare):
    options = {"spare": spare, "keep": [tk.Last(2), tk.Best("loss", mode="min")]}
    save_with_no_room(run, [1, 2, 3, 4], {2, 3}, **options)
    assert (steps_in(run), steps_in(spare)) == ([4], [2, 3])
    save_with_no_room(run, [5], (), **options)
    assert (steps_in(run), steps_in(spare)) == ([4, 5], [2])
    assert resumed(run, "best", **options) == 2


def test_a_step_saved_again_in_the_other_place_replaces_the_first(run, spare):
    save_with_no_room(run, [1], {1}, spare=spare)
    save_steps(run, [1], spare=spare)
    assert (steps_in(run), steps_in(spare)) == ([1], [])


def test_a_rewind_abandons_what_is_in_the_spare(run, spare):
    save_with_no_room(run, [1, 5], {5}, spare=spare)
    save_steps(run, [2], 1, spare=spare, keep=[tk.Last(1)])
    assert resumed(run, spare=spare) == 2
    assert steps_in(spare) == [5]


def test_damage_in_the_spare_falls_back_to_the_directory(run, spare):
    save_with_no_room(run, [1, 2], {2}, spare=spare)
    flip_bit(tk.find(spare).path / "weights.safetensors")
    with pytest.warns(tk.TorchkeepWarning, match="damaged"):
        assert resumed(run, spare=spare) == 1


def test_a_run_that_lives_only_in_the_spare_is_not_saved_over(run, spare):
    save_with_no_room(run, [1], {1}, spare=spare)
    with pytest.raises(tk.UsageError, match="resume"), tk.Checkpointer(run, marked(), spare=spare) as ckpt:
        ckpt.save(1)


def test_another_runs_checkpoints_in_the_spare_are_never_deleted_or_resumed(run, spare):
    save_steps(run, [1])
    save_steps(spare, [7, 8])
    before = files_in(spare)
    try:
        with collected_warnings():
            assert save_steps(run, [9], spare=spare, keep=[tk.Last(1)]) == 1
    except tk.UsageError as error:
        assert str(spare) in str(error)
    assert files_in(spare) == before


def test_sync_brings_checkpoints_back_and_retention_still_counts_each_once(run, spare):
    save_with_no_room(run, [1, 2, 3], {2, 3}, spare=spare)
    assert sorted(info.step for info in tk.sync(spare, run)) == [2, 3]
    assert resumed(run) == 3
    save_steps(run, [4], spare=spare, keep=[tk.Last(2)])
    assert steps_in(run) == [3, 4]
    assert 2 not in steps_in(spare)


def test_a_damaged_copy_does_not_hide_the_sound_one_in_the_spare(run, spare):
    save_with_no_room(run, [1, 2], {2}, spare=spare)
    tk.sync(spare, run)
    flip_bit(tk.find(run).path / "weights.safetensors")
    with collected_warnings():
        assert resumed(run, spare=spare) == 2


@pytest.mark.parametrize("kind", ["unmounted", "replaced by a file"])
def test_a_directory_that_goes_away_mid_run_is_covered_by_the_spare(tmp_path, run, spare, kind):
    (tmp_path / "mount").mkdir()
    run.symlink_to(tmp_path / "mount")
    state = marked()
    with collected_warnings() as messages, tk.Checkpointer(run, state, spare=spare, keep=[tk.Last(1)]) as ckpt:
        for step in (1, 2, 3):
            mark(state, step)
            ckpt.save(step)
            ckpt.wait()
            if step == 1:
                (tmp_path / "mount").rename(tmp_path / "away")
                if kind == "replaced by a file":
                    (tmp_path / "mount").touch()
    assert str(spare) in messages[0]
    assert steps_in(spare) == [3]
    (tmp_path / "mount").unlink(missing_ok=True)
    (tmp_path / "away").rename(tmp_path / "mount")
    assert save_steps(run, [4], spare=spare, keep=[tk.Last(1)]) == 3
    assert (steps_in(run), steps_in(spare)) == ([4], [])


def test_a_deleted_directory_is_made_again(run, spare):
    state = marked()
    with tk.Checkpointer(run, state, spare=spare, keep=[tk.Last(1)]) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        shutil.rmtree(run)
        mark(state, 2)
        ckpt.save(2)
    assert resumed(run) == 2


def obey_permissions():
    """Root ignores them only through its capabilities, which a process may give up."""
    if os.geteuid() == 0:
        version_3 = (ctypes.c_uint32 * 2)(0x20080522, 0)
        assert ctypes.CDLL(None).capset(version_3, (ctypes.c_uint32 * 6)()) == 0


def make_read_only(directory):
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)


@pytest.fixture
def permissions(tmp_path):
    if os.geteuid() == 0 and sys.platform != "linux":
        pytest.skip("root ignores permissions")
    yield
    for path in tmp_path.rglob("*"):
        path.chmod(0o755)


def warnings_at_the_start(run, **options):
    obey_permissions()
    with collected_warnings() as messages:
        ckpt = tk.Checkpointer(run, marked(), **options)
    ckpt.close()
    return messages


def test_a_place_that_cannot_be_written_gets_a_warning_at_the_start(tmp_path, run, spare, permissions):
    locked = tmp_path / "locked"
    locked.mkdir(0o555)
    for directory, backup in [(locked, None), (locked / "not" / "yet", spare), (run, locked)]:
        (message,) = in_new_process(warnings_at_the_start, directory, spare=backup)
        assert str(locked) in message
    assert in_new_process(warnings_at_the_start, run, spare=spare) == []
    assert files_in(tmp_path) == {}


def resume_and_save_as_a_user(run, steps, **options):
    obey_permissions()
    with collected_warnings():
        return resumed(run, **options), save_steps(run, steps, keep=[tk.Last(1)], **options)


def test_a_read_only_directory_resumes_and_a_save_to_it_is_a_clear_error(run, permissions):
    save_steps(run, [1])
    make_read_only(run)
    assert in_new_process(resume_and_save_as_a_user, run, []) == (1, 1)
    with pytest.raises(tk.StorageError, match="Permission denied"):
        in_new_process(resume_and_save_as_a_user, run, [2])
    assert steps_in(run) == [1]


def test_a_read_only_run_goes_on_in_its_spare(run, spare, permissions):
    save_steps(run, [1])
    make_read_only(run)
    assert in_new_process(resume_and_save_as_a_user, run, [2, 3], spare=spare) == (1, 1)
    assert in_new_process(resume_and_save_as_a_user, run, [4], spare=spare) == (3, 3)
    assert (steps_in(run), steps_in(spare)) == ([1], [4])


def one_rank_has_no_room(run, spare):
    rank = dist.get_rank()
    own = torch.zeros(1500)
    state = {"own": tk.per_rank(own)}
    watch(spare, lambda kind, _: kind == "create" and limit_files_to(None))
    with collected_warnings() as messages, tk.Checkpointer(run, state, spare=spare) as ckpt:
        for step in (1, 2):
            own.fill_(10 * step + rank)
            limit_files_to(4000 if (step, rank) == (2, 1) else None)
            ckpt.save(step)
            ckpt.wait()
    own.zero_()
    with tk.Checkpointer(run, state, spare=spare) as ckpt:
        return ckpt.resume().step, own.unique().item(), len(messages)


def test_when_one_rank_cannot_write_all_turn_to_the_spare(run, spare):
    first, second = on_ranks(2, one_rank_has_no_room, run, spare, limit=30)
    assert (first, second[:2]) == ((2, 20, 1), (2, 21))
    assert (steps_in(run), steps_in(spare)) == ([1], [2])
    assert folders_in(run) == {tk.find(run).path}
