"""Threads, forks, reruns and readers beside a session, and failures that come after the last call."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.processes import Child, in_new_process
from tests.runs import collected_warnings, mark, mark_of, marked, save_steps, steps_in
from torchkeep.catalog import mirror
from torchkeep.storage.local import LocalStore

pytestmark = pytest.mark.slow


def hold_commits(monkeypatch):
    """Returns an event. Until it is set, no write in this process commits."""
    may_commit, publish, process = threading.Event(), LocalStore.publish, os.getpid()

    def held(store, path, data):
        assert os.getpid() != process or may_commit.wait(60)
        publish(store, path, data)

    monkeypatch.setattr(LocalStore, "publish", held)
    return may_commit


def test_threads_take_turns(run):
    errors = []

    def work(ckpt):
        try:
            for _ in range(10):
                ckpt.save(1)
        except Exception as error:
            errors.append(error)

    with tk.Checkpointer(run, marked(), keep=[tk.Last(1)]) as ckpt:
        threads = [threading.Thread(target=work, args=(ckpt,)) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (errors, steps_in(run), len(ckpt.timings)) == ([], [1], 30)


def test_a_cell_that_is_run_again_waits_for_the_earlier_write(run, monkeypatch):
    may_commit = hold_commits(monkeypatch)
    first = tk.Checkpointer(run, marked())
    first.save(10)
    threading.Timer(0.2, may_commit.set).start()
    assert save_steps(run / ".." / run.name, [20]) == 10
    first.close()


def _fork_during_a_write(run):
    with pytest.MonkeyPatch.context() as monkeypatch, tk.Checkpointer(run, marked()) as ckpt:
        may_commit = hold_commits(monkeypatch)
        ckpt.save(1)
        child = os.fork()
        if child == 0:
            signal.alarm(30)
            ckpt.wait()
            ckpt.close()
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        may_commit.set()
    return status


def test_a_forked_child_does_not_wait_for_its_parents_write(run):
    assert in_new_process(_fork_during_a_write, run) == 0
    assert steps_in(run) == [1]


def _save_in_one_child_after_another(run):
    state = marked()
    with tk.Checkpointer(run, state) as ckpt:
        mark(state, 1)
        ckpt.save(1)
        while not ckpt.timings[0].durable or threading.active_count() > 1:
            time.sleep(0.01)
        for step in (2, 3):
            child = os.fork()
            if child == 0:
                mark(state, step)
                ckpt.save(step)
                ckpt.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0


def test_forked_children_save_soundly_on_the_parents_line(run):
    in_new_process(_save_in_one_child_after_another, run)
    assert [tk.read(info)["weights"].unique().item() for info in tk.checkpoints(run)] == [1, 2, 3]
    assert save_steps(run, []) == 3


UNCLOSED = """
import resource, sys, torch, torchkeep as tk
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
ckpt = tk.Checkpointer(sys.argv[1], {"x": torch.zeros(1_000_000)})
ckpt.save(1)
print("the end", end="")
"""


@pytest.mark.parametrize(("ending", "status"), [("", 1), ("try: ckpt.wait()\nexcept tk.StorageError: pass", 0)])
def test_a_failed_last_save_fails_the_process_unless_the_script_has_heard_of_it(run, ending, status):
    done = subprocess.run([sys.executable, "-c", UNCLOSED + ending, run], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "the end")
    assert "Saving step 1 failed" in done.stderr


@pytest.mark.parametrize("registered", ["before the import", "after the import"])
def test_a_save_that_fails_in_an_atexit_handler_fails_the_process(run, registered):
    script = UNCLOSED.replace("ckpt.save(1)\n", "")
    register = "import atexit; atexit.register(lambda: (ckpt.save(1), ckpt.close()))\n"
    script = register + script if registered == "before the import" else script + register
    assert subprocess.run([sys.executable, "-c", script, run], capture_output=True).returncode == 1


def _fail_to_save_and_return(run):
    run.write_text("a file, where the directory should be")
    with collected_warnings():
        ckpt = tk.Checkpointer(run / "inside", marked(), spare=run / "spare")
        ckpt.save(1)


def test_it_fails_a_process_that_multiprocessing_started_too(run):
    child = Child(_fail_to_save_and_return, run)
    child.process.join(60)
    assert child.process.exitcode == 1


@pytest.mark.parametrize("place", ["run", "mirror"])
def test_a_checkpoint_that_cannot_be_deleted_gets_one_warning_and_the_rest_are_pruned(tmp_path, monkeypatch, place):
    options, delete = {"mirror": tmp_path / "mirror"}, LocalStore.delete
    save_steps(tmp_path / "run", [10, 20, 30], **options)
    stuck = tk.find(tmp_path / place, 10).path

    def refusing(store, path):
        if store.location(path).parent == stuck:
            raise tk.StorageError(f"Cannot delete {store.location(path)}: {os.strerror(errno.EACCES)}.")
        delete(store, path)

    monkeypatch.setattr(LocalStore, "delete", refusing)
    with collected_warnings() as warnings:
        save_steps(tmp_path / "run", [40, 50], keep=[tk.Last(1)], **options)
    assert [warning.endswith("Step 10 stays for now, and training goes on.") for warning in warnings] == [True]
    assert steps_in(tmp_path / place) == [10, 50]


def test_nothing_is_pruned_for_a_checkpoint_whose_manifest_was_written_wrongly(run, monkeypatch):
    save_steps(run, [1])
    publish = LocalStore.publish
    monkeypatch.setattr(LocalStore, "publish", lambda store, path, data: publish(store, path, data[:-2] + b"!\n"))
    with pytest.raises(tk.StorageError, match="checksum"):
        save_steps(run, [2], keep=[tk.Last(1)])
    assert save_steps(run, []) == 1


def _stop_while_the_mirror_is_away(run, signalled):
    mirror.SECONDS_AFTER_STOP = 0.2
    save_steps(run, [1])
    run.with_name("mirror").symlink_to("unmounted")
    options = {"mirror": run.with_name("mirror"), "every": 100, "timeout": 3600}
    try:
        with collected_warnings(), tk.Checkpointer(run, marked(), **options) as ckpt:
            ckpt.resume()
            if signalled == "in the loop":
                os.kill(os.getpid(), signal.SIGTERM)
                ckpt.maybe_save(2)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
    except tk.Preempted as stop:
        return stop.code, stop.step


@pytest.mark.parametrize(("signalled", "step"), [("in the loop", 2), ("while closing", 1)])
def test_after_a_signal_to_stop_the_mirror_does_not_get_its_whole_timeout(run, signalled, step):
    assert in_new_process(_stop_while_the_mirror_is_away, run, signalled) == (143, step)


def resume(run, _):
    state = marked()
    with tk.Checkpointer(run, state) as ckpt:
        assert ckpt.resume().step == mark_of(state)
    return mark_of(state)


def load_weights(run, _):
    model = torch.nn.ParameterDict({"weights": torch.zeros(1500)})
    tk.load_weights(model, run, strict=False)
    return model["weights"].unique().item()


def sync(run, scratch):
    tk.sync(run, scratch)
    return tk.read(scratch)["notes"]["mark"]


def command(*words):
    def call(run, _):
        outcome = torchkeep(words[0], run, *words[1:], "--json")
        assert outcome.status == 0, outcome
        return outcome.json["checkpoints"][-1]["step"] if words[0] == "verify" else tk.find(run).step

    return call


READERS = {
    "read": lambda run, _: tk.read(run)["notes"]["mark"],
    "find": lambda run, _: tk.find(run).step,
    "checkpoints": lambda run, _: tk.checkpoints(run)[-1].step,
    "load_weights": load_weights,
    "resume": resume,
    "sync": sync,
    "convert": lambda run, scratch: tk.read(tk.convert(run, scratch))["notes"]["mark"],
    "verify": command("verify"),
    "prune": command("prune", "--last", "1"),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_moves_on_whenever_a_live_run_replaces_the_checkpoint(tmp_path, run, monkeypatch, reader):
    """The run saves its next step, and prunes the last, just before each of the reader's operations in turn."""
    state, countdown, me = marked(), [None], threading.current_thread()
    lock = threading.Lock()

    def interrupted(operation):
        def call(store, *args):
            if countdown[0] is not None and threading.current_thread() is me and lock.acquire(blocking=False):
                countdown[0] -= 1
                if countdown[0] < 0:
                    countdown[0] = None
                    mark(state, mark_of(state) + 1)
                    live.save(mark_of(state))
                lock.release()
            return operation(store, *args)

        return call

    for name in ("names", "sizes", "open", "is_file", "sync_folder"):
        monkeypatch.setattr(LocalStore, name, interrupted(getattr(LocalStore, name)))
    with tk.Checkpointer(run, state, keep=[tk.Last(1)], background=False) as live:
        mark(state, 1)
        live.save(1)
        for moment in itertools.count():
            before, countdown[0] = mark_of(state), moment
            assert READERS[reader](run, tmp_path / str(moment)) in (before, before + 1)
            if countdown[0] is not None:
                break
        countdown[0] = None
    assert moment > 3


def test_a_named_checkpoint_that_is_pruned_while_it_is_read_is_not_called_damaged(run, monkeypatch):
    save_steps(run, [1])
    path, open_file = tk.find(run).path, LocalStore.open

    def prune_first(store, name):
        if name == "weights.safetensors":
            monkeypatch.undo()
            save_steps(run, [2], keep=[tk.Last(1)])
        return open_file(store, name)

    monkeypatch.setattr(LocalStore, "open", prune_first)
    with pytest.raises(tk.NotFoundError, match="deleted while it was being read"):
        tk.read(path)
