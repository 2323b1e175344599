"""Two jobs on a store without locks, with one of them held up at the worst moment."""

import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import collected_warnings, mark, mark_of, marked, save_steps
from torchkeep.catalog import commit
from torchkeep.storage.local import LocalStore
from torchkeep.storage.remote import RemoteStore
from torchkeep.training import writer


class NothingShared(dict):
    """Keeps the sessions of this process as unaware of each other as two processes are."""

    def __setitem__(self, key, value):
        pass


@pytest.mark.parametrize(("held_step", "other_step"), [(20, 11), (20, 20), (11, 20)])
def test_one_job_is_stopped_and_the_others_checkpoint_is_sound(tmp_path, monkeypatch, held_step, other_step):
    url, keep = f"memory://{tmp_path.name}/run", [tk.Last(1)]
    save_steps(url, [10])
    monkeypatch.setattr(writer, "writers_by_place", NothingShared())
    about_to_commit, may_commit, publish = threading.Event(), threading.Event(), RemoteStore.publish

    def hold_the_first_manifest(store, path, data):
        if path.endswith("manifest.json") and not about_to_commit.is_set():
            about_to_commit.set()
            assert may_commit.wait(60)
        publish(store, path, data)

    monkeypatch.setattr(RemoteStore, "publish", hold_the_first_manifest)
    state = marked()
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(save_steps, url, [held_step], keep=keep)
        assert about_to_commit.wait(60)
        with collected_warnings(), tk.Checkpointer(url, state, keep=keep) as other:
            other.resume()
            mark(state, other_step)
            other.save(other_step)
            other.wait()
            may_commit.set()
            errors = [held.exception()]
            try:
                mark(state, 30)
                other.save(30)
                other.wait()
            except tk.StorageError as error:
                errors.append(error)

    (error,) = filter(None, errors)
    assert isinstance(error, tk.StorageError)
    assert "another job" in str(error).lower()
    with collected_warnings(), tk.Checkpointer(url, state) as ckpt:
        assert ckpt.resume().step == mark_of(state) == (held_step if held_step > other_step else 30)


def test_sync_leaves_alone_a_copy_that_another_process_is_making(tmp_path, run, monkeypatch):
    save_steps(run, [1])
    copy, publish, copied_meanwhile = tmp_path / "copy", LocalStore.publish, []

    def sync_elsewhere_first(store, path, data):
        if not copied_meanwhile:
            copied_meanwhile.extend(in_new_process(tk.sync, run, copy))
        publish(store, path, data)

    monkeypatch.setattr(LocalStore, "publish", sync_elsewhere_first)
    copies = [*tk.sync(run, copy), *copied_meanwhile]
    assert len({info.path for info in copies}) == 2
    assert [tk.read(info)["notes"]["mark"] for info in copies] == [1, 1]


@pytest.mark.parametrize(("seconds", "is_cleared"), [(900, False), (0, True)])
def test_a_leftover_in_a_bucket_is_cleared_only_once_it_is_overtaken_and_old(
    tmp_path, monkeypatch, seconds, is_cleared
):
    monkeypatch.setattr(commit, "SECONDS_UNTIL_ABANDONED", seconds)
    url, files = f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    marks = [f"{url}/step-{step:08d}-abcd/.unfinished" for step in (5, 50)]
    files.pipe(dict.fromkeys(marks, b""))
    save_steps(url, [10, 20])
    assert [files.exists(mark) for mark in marks] == [not is_cleared, True]
