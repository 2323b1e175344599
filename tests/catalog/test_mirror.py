import shutil
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import collected_warnings, files_in, flip_bit, mark, mark_of, marked, save_steps, steps_in
from torchkeep.storage import open_files
from torchkeep.storage.local import LocalStore

PATIENCE = 60


class Far(LocalStore):
    """A mirror whose line the test can hold up or cut. `before(action, path)` is called for each request."""

    def __init__(self, root, before):
        super().__init__(root)
        self._before = before

    def at(self, path):
        return Far(super().at(path).location(), self._before)

    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name.startswith("_") or name in ("at", "location", "impatient") or not callable(method):
            return method

        def request(*args):
            self._before(name, args[0] if args else "")
            return method(*args)

        return request


class Line:
    def __init__(self, *, up=True):
        self.up, self.refused = up, 0

    def __call__(self, action, path):
        if not self.up:
            self.refused += 1
            raise tk.StorageError("The line is down.")


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def save(ckpt, state, *steps):
    for step in steps:
        mark(state, step)
        ckpt.save(step, metrics={"loss": abs(step - 2)})
        ckpt.wait()


def resumed(run, *source, **options):
    state = marked()
    with tk.Checkpointer(run, state, timeout=PATIENCE, **options) as ckpt:
        step = ckpt.resume(*source).step
    assert mark_of(state) == step
    return step


def test_after_close_the_mirror_holds_what_the_directory_does(run, mirror):
    state, keep = marked(), [tk.Last(2), tk.Best("loss", mode="min"), tk.Every(3, entries=["weights"])]
    with tk.Checkpointer(run, state, mirror=mirror, keep=keep, timeout=PATIENCE) as ckpt:
        save(ckpt, state, 1, 2, 3, 4, 5, 5)
    for place in (run, mirror):
        assert [(info.step, info.complete) for info in tk.checkpoints(place)] == [
            (2, True),
            (3, False),
            (4, True),
            (5, True),
        ]
        assert len(list(place.glob("step-*"))) == 4
    assert (mirror / "metrics.jsonl").read_text() == (run / "metrics.jsonl").read_text()
    assert resumed(mirror) == 5


def test_a_slow_mirror_blocks_no_save_lists_nothing_partial_and_skips_ahead(run, mirror):
    held, go, published = threading.Event(), threading.Event(), []

    def hold(action, path):
        if action == "create" and "step-00000003" in path:
            held.set()
            assert go.wait(PATIENCE)
        if action == "publish" and path.endswith("manifest.json"):
            published.append(int(path.split("-")[1]))

    state, keep = marked(), [tk.Last(1), tk.Every(5)]
    with tk.Checkpointer(run, state, mirror=Far(mirror, hold), keep=keep, timeout=PATIENCE) as ckpt:
        try:
            save(ckpt, state, 1)
            until(lambda: steps_in(mirror) == [1])
            save(ckpt, state, 3)
            assert held.wait(PATIENCE)
            save(ckpt, state, 4, 5, 6, 7, 8)
            assert steps_in(mirror) == [1]
        finally:
            go.set()
    assert sorted(published) == [1, 3, 5, 8]
    assert steps_in(mirror) == steps_in(run) == [5, 8]
    assert len(list(mirror.glob("step-*"))) == 2


def test_a_mirror_that_is_always_slower_than_the_saves_still_gets_checkpoints(run, mirror):
    """Each request lasts until another save has pruned the one before."""
    turn, over = threading.Semaphore(0), threading.Event()

    def crawl(action, path):
        if action == "create" and not over.is_set():
            assert turn.acquire(timeout=PATIENCE)

    state = marked()
    with tk.Checkpointer(run, state, mirror=Far(mirror, crawl), keep=[tk.Last(1)], timeout=PATIENCE) as ckpt:
        try:
            for step in range(1, 200):
                save(ckpt, state, step)
                turn.release()
                if arrived := steps_in(mirror):
                    break
        finally:
            over.set()
            turn.release(100)
    assert arrived
    assert steps_in(mirror) == steps_in(run) == [step]


def test_an_outage_is_one_warning_and_the_uploads_catch_up(run, mirror):
    state, line = marked(), Line()
    options = {"mirror": Far(mirror, line), "keep": [tk.Last(1)], "timeout": PATIENCE}
    with collected_warnings() as messages, tk.Checkpointer(run, state, **options) as ckpt:
        save(ckpt, state, 1)
        until(lambda: steps_in(mirror) == [1])
        line.up = False
        save(ckpt, state, 2, 3, 4)
        until(lambda: line.refused > 2)
        assert (steps_in(run), steps_in(mirror)) == ([4], [1])
        line.up = True
        until(lambda: steps_in(mirror) == [4])
    assert len(messages) == 1 and str(mirror) in messages[0]


def test_close_gives_up_in_time_and_says_how_to_finish(run, mirror):
    def refuse_data(action, path):
        if action == "create":
            raise tk.StorageError("The bucket is full.")

    save_steps(run, [1], mirror=mirror)
    with collected_warnings(), pytest.raises(tk.StorageError, match="sync"):
        save_steps(run, [2], mirror=Far(mirror, refuse_data), keep=[tk.Last(1)], timeout=0.2)
    assert (steps_in(run), resumed(mirror)) == ([2], 1)
    tk.sync(run, mirror)
    assert resumed(mirror) == 2


def test_close_gives_up_on_a_request_that_hangs(run, mirror):
    go = threading.Event()
    try:
        with pytest.raises(tk.StorageError, match="sync"):
            save_steps(run, [1], mirror=Far(mirror, lambda action, _: action == "create" and go.wait()), timeout=0.2)
    finally:
        go.set()
    assert resumed(run) == 1


def test_a_restart_uploads_what_the_last_process_could_not(run, mirror):
    save_steps(run, [1, 2])
    assert resumed(run, mirror=mirror) == 2
    assert steps_in(mirror) == [1, 2]


def test_the_last_good_checkpoint_stays_when_its_successor_rots_before_the_upload(run, mirror):
    save_steps(run, [1], mirror=mirror, keep=[tk.Last(1)])

    def rot(action, path):
        if action == "make_folder" and path.startswith("step-00000002"):
            (run / path / "weights.safetensors").write_bytes(bytes((run / path / "weights.safetensors").stat().st_size))

    try:
        with collected_warnings() as messages:
            save_steps(run, [2], mirror=Far(mirror, rot), keep=[tk.Last(1)], timeout=5)
    except tk.TorchkeepError as error:
        messages = [str(error)]
    assert "damaged" in "".join(messages)
    assert (steps_in(mirror), resumed(mirror)) == ([1], 1)


def test_a_new_machine_resumes_from_the_mirror_and_keeps_the_best(run, mirror):
    state, options = marked(), {"mirror": mirror, "keep": [tk.Last(1), tk.Best("loss", mode="min"), tk.Every(3)]}
    with tk.Checkpointer(run, state, **options) as ckpt:
        save(ckpt, state, 1, 2, 3, 4)
    shutil.rmtree(run)
    state = marked()
    with tk.Checkpointer(run, state, **options) as ckpt:
        assert ckpt.resume().step == mark_of(state) == 4
        assert ckpt.best("loss", mode="min").step == 2
        save(ckpt, state, 5)
    assert (tk.find(run, "best").step, steps_in(mirror)) == (2, [2, 3, 5])
    assert len((mirror / "metrics.jsonl").read_text().splitlines()) == 5
    assert resumed(run, 3, **options) == 3


def test_a_milestone_that_only_the_mirror_has_is_not_sent_again(run, mirror):
    options = {"mirror": mirror, "keep": [tk.Last(1), tk.Every(10)]}
    save_steps(run, [10, 11], **options)
    shutil.rmtree(run)
    save_steps(run, [12, 13], **options)
    assert steps_in(mirror) == [10, 13]


def test_a_directory_that_is_behind_the_mirror_goes_on_from_the_mirror(tmp_path, run, mirror):
    save_steps(run, [1], mirror=mirror)
    assert save_steps(tmp_path / "other machine", [2], mirror=mirror) == 1
    assert save_steps(run, [3], mirror=mirror) == 2
    assert steps_in(mirror) == [1, 2, 3]


@pytest.mark.parametrize("name", ["weights.safetensors", "manifest.json"])
def test_a_damaged_local_checkpoint_is_replaced_from_the_mirror(run, mirror, name):
    save_steps(run, [1, 2], mirror=mirror)
    before = files_in(run)
    flip_bit(tk.find(run).path / name, -20)
    with pytest.warns(tk.TorchkeepWarning, match="mirror"):
        assert resumed(run, mirror=mirror) == 2
    assert sorted(files_in(run).values()) == sorted(before.values())


def test_a_damaged_checkpoint_in_the_mirror_is_passed_over(run, mirror):
    save_steps(run, [1, 2], mirror=mirror)
    shutil.rmtree(run)
    flip_bit(tk.find(mirror).path / "weights.safetensors")
    with pytest.warns(tk.TorchkeepWarning, match="damaged"):
        assert resumed(run, mirror=mirror) == 1


@pytest.mark.parametrize("name", ["weights.safetensors", "manifest.json"])
def test_a_mirror_with_only_damage_is_no_fresh_start(run, mirror, name):
    save_steps(run, [1], mirror=mirror)
    shutil.rmtree(run)
    flip_bit(tk.find(mirror).path / name, -20)
    with collected_warnings(), pytest.raises(tk.DamagedError):
        save_steps(run, [], mirror=mirror)


def test_an_unreachable_mirror_is_no_fresh_start_but_stops_no_local_resume(run, mirror):
    line = Line(up=False)
    with collected_warnings(), pytest.raises(tk.StorageError, match="line is down"):
        save_steps(run, [], mirror=Far(mirror, line), timeout=PATIENCE)
    save_steps(run, [1])
    with collected_warnings() as messages, tk.Checkpointer(run, marked(), mirror=Far(mirror, line)) as ckpt:
        try:
            assert ckpt.resume().step == 1
        finally:
            line.up = True
    assert "line is down" in messages[0]


def test_a_rewind_reaches_the_mirror(run, mirror):
    save_steps(run, [1, 5, 6], mirror=mirror)
    save_steps(run, [2], 1, mirror=mirror, keep=[tk.Last(1)])
    shutil.rmtree(run)
    assert resumed(run, mirror=mirror) == 2
    assert steps_in(mirror, abandoned=True) == [2, 5, 6]


def test_a_mirror_that_holds_another_run_is_left_alone(run, mirror):
    save_steps(run, [1])
    save_steps(mirror, [7, 8])
    before = files_in(mirror)
    with collected_warnings() as messages, pytest.raises(tk.StorageError, match=str(mirror)):
        save_steps(run, [2], mirror=mirror, keep=[tk.Last(1)], timeout=PATIENCE)
    assert "run" in messages[0]
    assert (steps_in(run), files_in(mirror)) == ([2], before)


@pytest.mark.slow
def test_the_interpreter_waits_for_the_mirror_of_an_unclosed_checkpointer(run, mirror):
    script = "import sys, torchkeep as tk; tk.Checkpointer(sys.argv[1], {'a': {'n': 1}}, mirror=sys.argv[2]).save(1)"
    done = subprocess.run([sys.executable, "-c", script, run, mirror], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert tk.read(mirror)["a"] == {"n": 1}


@pytest.mark.slow
def test_training_goes_on_while_the_server_is_stopped_in_an_upload_and_restarted(tmp_path, run, s3):
    url, keep = s3.url("mirrored"), [tk.Last(1), tk.Every(3)]
    options = {"mirror": url, "storage_options": s3.options, "keep": keep, "timeout": 4 * PATIENCE}
    state, client = {"weights": torch.zeros(12_000_000), "notes": {"mark": None}}, s3.client()

    def listed():
        return steps_in(url, storage_options=s3.options)

    def has_begun(step):
        where = {"Bucket": url.split("/")[2], "Prefix": f"mirrored/step-{step:08d}"}
        return client.list_objects_v2(**where).get("Contents") or client.list_multipart_uploads(**where).get("Uploads")

    with collected_warnings() as messages, tk.Checkpointer(run, state, **options) as ckpt:
        ckpt.resume()
        save(ckpt, state, 1)
        until(lambda: listed() == [1])
        save(ckpt, state, 3)
        until(lambda: has_begun(3))
        s3.stop()
        try:
            save(ckpt, state, 4, 5)
            assert steps_in(run) == [3, 5]
        finally:
            s3.start()
        assert listed()
    assert not any("damaged" in message for message in messages), "a half-uploaded checkpoint had a manifest"
    assert listed() == [3, 5]
    assert tk.read(tk.find(url, 3, storage_options=s3.options))["weights"].eq(3).all()
    mark(state, -1)
    with tk.Checkpointer(tmp_path / "new machine", state, **options) as ckpt:
        assert ckpt.resume().step == mark_of(state) == 5


def test_a_thinned_copy_never_replaces_the_mirror_s_only_whole_checkpoint(run, mirror, monkeypatch):
    create = LocalStore.create

    def refuse_step_2(store, path, size=None):
        if store.location() == mirror and path.startswith("step-00000002"):
            raise tk.StorageError("The store is down.")
        return create(store, path, size)

    monkeypatch.setattr(LocalStore, "create", refuse_step_2)
    keep = [tk.Last(1), tk.Best("loss", mode="min", entries=["weights"])]
    with tk.Checkpointer(run, marked(), keep=keep, mirror=mirror) as ckpt:
        ckpt.save(1, metrics={"loss": 0.1})
    with pytest.warns(tk.TorchkeepWarning, match="behind"), pytest.raises(tk.StorageError, match="caught up"):
        save_steps(run, [2], keep=keep, mirror=mirror, timeout=1.5)
    assert tk.find(mirror).step == 1


def test_what_was_saved_while_the_mirror_was_away_stays_the_head(tmp_path, run, mirror):
    save_steps(run, [1], mirror=mirror)
    save_steps(tmp_path / "other machine", [2, 3, 4, 5], mirror=mirror)
    mirror.rename(tmp_path / "away")
    mirror.symlink_to(tmp_path / "unmounted")
    with pytest.warns(tk.TorchkeepWarning), pytest.raises(tk.StorageError):
        save_steps(run, [100], mirror=mirror, timeout=0.1)
    mirror.unlink()
    (tmp_path / "away").rename(mirror)
    with pytest.warns(tk.TorchkeepWarning, match="step 100 in .* step 5 in"):
        assert save_steps(run, [], mirror=mirror) == 100


def test_a_checkpoint_of_more_files_than_stay_open_is_not_pruned_during_its_upload(run, mirror, monkeypatch):
    monkeypatch.setattr(open_files, "_MOST_KEPT_OPEN", 4)
    uploading, go = threading.Event(), threading.Event()

    def hold(action, _):
        if action == "create":
            uploading.set()
            go.wait()

    with tk.Checkpointer(run, marked(), keep=[tk.Last(1)], mirror=Far(mirror, hold), background=False) as ckpt:
        ckpt.save(1)
        assert uploading.wait(60)
        ckpt.save(2)
        kept = steps_in(run)
        go.set()
        until(lambda: steps_in(mirror) == [2])
        ckpt.save(3)
    assert kept == [1, 2]
    assert 1 not in steps_in(run)


def test_a_checkpoint_that_another_job_prunes_before_its_upload_is_made_up_for(run, mirror):
    go, state = threading.Event(), marked()

    def hold(action, path):
        if action == "touch":
            assert go.wait(PATIENCE)

    with tk.Checkpointer(run, state, mirror=Far(mirror, hold), timeout=PATIENCE) as first:
        try:
            save(first, state, 1)
            with tk.Checkpointer(run, state, keep=[tk.Last(1)]) as second:
                second.resume()
                save(second, state, 2)
        finally:
            go.set()
    assert resumed(mirror) == 2


def test_mirror_every_sends_the_newest_at_each_multiple_with_the_best_and_always_the_last(run, mirror):
    state, keep = marked(), [tk.Last(9), tk.Best("loss", mode="min")]
    with tk.Checkpointer(run, state, keep=keep, mirror=mirror, mirror_every=4) as ckpt:
        for step, expected in enumerate([[], [], [], [2, 4], [2, 4], [2, 4]], start=1):
            ckpt.save(step, metrics={"loss": abs(step - 2)})
            ckpt.wait()
            until(lambda expected=expected: steps_in(mirror) == expected)
    assert steps_in(mirror) == [2, 4, 6]


def test_mirror_every_counts_time_from_what_the_mirror_holds(run, mirror):
    state = marked()
    for steps in ([1, 2, 3], [4, 5]):
        with tk.Checkpointer(run, state, mirror=mirror, mirror_every=timedelta(hours=1)) as ckpt:
            ckpt.resume()
            for step in steps:
                ckpt.save(step)
                until(lambda: steps_in(mirror))
    assert steps_in(mirror) == [1, 3, 5]


def test_mirror_every_does_not_hold_back_the_first_checkpoint_after_going_back(run, mirror):
    save_steps(run, [10, 20], mirror=mirror)
    with tk.Checkpointer(run, marked(), mirror=mirror, mirror_every=100) as ckpt:
        ckpt.resume(10)
        ckpt.save(11)
        until(lambda: steps_in(mirror) == [10, 11])


def save_and_never_close(run, mirror):
    save_and_never_close.ckpt = ckpt = tk.Checkpointer(run, marked(), mirror=mirror, mirror_every=100)
    for step in (1, 2, 3):
        ckpt.save(step)


def test_the_last_checkpoint_goes_when_the_process_ends_without_closing(run, mirror):
    in_new_process(save_and_never_close, run, mirror)
    assert steps_in(mirror) == [3]


def test_a_job_that_is_ending_sends_its_newest_checkpoint_first(run, mirror):
    begun = []
    far = Far(mirror, lambda action, path: begun.append(path[:13]) if action == "create" else None)
    with tk.Checkpointer(run, marked(), keep=[tk.Every(1)], mirror=far, mirror_every=10) as ckpt:
        for step in (10, 11, 12):
            ckpt.save(step)
            until(lambda: steps_in(mirror))
    assert list(dict.fromkeys(begun)) == ["step-00000010", "step-00000012", "step-00000011"]
