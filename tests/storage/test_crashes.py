import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import torchkeep as tk
from tests.processes import Died, in_new_process
from tests.runs import collected_warnings, mark, mark_of, marked, save_steps, steps_in
from tests.storage.operations import watch

pytestmark = pytest.mark.slow

OLD, NEW = 10, 77


def save_new(run, step, background=True):
    state = marked()
    with tk.Checkpointer(run, state, keep=[tk.Last(1)], background=background) as ckpt:
        ckpt.resume()
        mark(state, NEW)
        ckpt.save(step, metrics={"mark": NEW})


def save_and_die(run, step, background, fatal):
    count = itertools.count()
    watch(run, lambda *_: next(count) == fatal and os.kill(os.getpid(), signal.SIGKILL))
    save_new(run, step, background)


def recover(run):
    """Resume, check that the next save clears all leftovers, and return the mark of the save that had survived."""
    state = marked()
    listed = steps_in(run)
    assert len(listed) == len(set(listed))
    with tk.Checkpointer(run, state, keep=[tk.Last(1)]) as ckpt:
        resumed = ckpt.resume()
        survivor = mark_of(state) if resumed.path else None
        assert resumed.metrics == ({"mark": NEW} if survivor == NEW else {})
        ckpt.save(99)
    assert {path.name for path in run.iterdir()} - {".lock", "metrics.jsonl"} == {tk.find(run, 99).path.name}
    return survivor


@pytest.mark.parametrize(
    ("earlier", "step", "background"),
    [([], 20, True), ([OLD], 20, True), ([OLD], OLD, False)],
    ids=["first save", "save and prune", "replace"],
)
def test_a_kill_at_any_operation_leaves_the_newest_committed_checkpoint(tmp_path, earlier, step, background):
    survivors = []
    for fatal in itertools.count():
        run = tmp_path / str(fatal)
        save_steps(run, earlier)
        try:
            in_new_process(save_and_die, run, step, background, fatal)
        except Died as death:
            assert death.exitcode == -signal.SIGKILL
            survivors.append(recover(run))
        else:
            break
    assert len(survivors) > 10
    assert [survivor for survivor, _ in itertools.groupby(survivors)] == [OLD if earlier else None, NEW]


def fail_each_operation(folder, step):
    left, failed = [-1], []

    def fail(kind, target):
        left[0] -= 1
        if left[0] == -1:
            failed.append(kind)
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    save_steps(folder / "template", [OLD])
    watch(folder, fail)
    for index in itertools.count():
        run = shutil.copytree(folder / "template", folder / str(index))
        left[0], raised = index, False
        try:
            with collected_warnings():
                save_new(run, step)
        except tk.StorageError:
            raised = True
        if left[0] >= 0:
            return failed
        survivor = recover(run)
        assert survivor == NEW or (raised and survivor == OLD), f"operation {index}, a {failed[-1]}"


@pytest.mark.parametrize("step", [20, OLD], ids=["save and prune", "replace"])
def test_an_error_at_any_operation_is_a_storage_error_and_loses_nothing(tmp_path, step):
    assert set(in_new_process(fail_each_operation, tmp_path, step)) >= {"create", "write", "sync", "delete"}


def traced_save(run, step, background):
    trace = []
    watch(run, lambda *operation: trace.append(operation))
    save_new(run, step, background)
    return trace


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS syncs through fcntl")
@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("step", [20, OLD], ids=["save and prune", "replace"])
def test_data_is_synced_before_the_manifest_and_the_manifest_before_any_delete(run, step, background):
    """A kill leaves the page cache intact, so only this order shows that a power cut is survived too."""
    save_steps(run, [OLD])
    old = tk.find(run).path
    trace = in_new_process(traced_save, run, step, background)
    new = tk.find(run).path
    manifest = new / "manifest.json"
    assert new != old

    def when(kind, path):
        return [at for at, operation in enumerate(trace) if operation == (kind, path.stat().st_ino)]

    commit = trace.index(("rename", str(manifest)))
    deletes = [at for at, (kind, path) in enumerate(trace) if kind == "delete" and Path(path).parent == old]
    for file in new.iterdir():
        assert max(when("write", file), default=-1) < max(when("sync", file)) < commit, file.name
    data = {str(file) for file in new.iterdir() if file != manifest}
    created = max(at for at, (kind, path) in enumerate(trace) if kind in ("create", "rename") and path in data)
    assert any(created < at < commit for at in when("sync", new)), "the data files' names"
    assert any(commit < at < deletes[0] for at in when("sync", new)), "the manifest's name"
    assert any(trace.index(("mkdir", str(new))) < at < deletes[0] for at in when("sync", run)), "the directory's name"
    assert trace[deletes[0]][1] == str(old / "manifest.json")
    assert not old.exists()


def leftovers_at_first_write(run, leftovers):
    seen = []
    watch(
        run, lambda kind, path: kind == "create" and path.endswith(".safetensors") and seen.append(leftovers.exists())
    )
    save_new(run, 30)
    return seen[0]


def die_before_the_commit(run):
    watch(run, lambda kind, path: str(path).endswith("manifest.json") and os.kill(os.getpid(), signal.SIGKILL))
    save_new(run, 20)


def test_leftovers_are_cleared_before_the_next_save_needs_the_space(run):
    save_steps(run, [OLD])
    with pytest.raises(Died):
        in_new_process(die_before_the_commit, run)
    (leftovers,) = {path for path in run.iterdir() if path.is_dir()} - {tk.find(run).path}
    assert in_new_process(leftovers_at_first_write, run, leftovers) is False
