"""Each job here leads a session of its own and has that signalled, so the moment is exact and nothing else is hit."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2

import pytest
import torch
from torch.utils.data import DataLoader

import torchkeep as tk
from tests.processes import Died, in_new_process
from tests.runs import collected_warnings, mark, mark_of, marked, resumed_mark, save_steps, steps_in
from tests.storage.operations import watch


def in_own_session(function, *args, **kwargs):
    return in_new_process(_lead_session, function, args, kwargs)


def _lead_session(function, args, kwargs):
    os.setsid()
    return function(*args, **kwargs)


def signal_group(*numbers):
    assert os.getsid(0) == os.getpid()
    for number in numbers:
        os.killpg(os.getpid(), number)


def preempt_from_outside():
    """As a scheduler does. Workers tell this from a SIGTERM of their parent's, which is how a loader ends them."""
    assert os.getsid(0) == os.getpid()
    subprocess.run(["sh", "-c", f"kill -s TERM -- -{os.getpid()}"], start_new_session=True, check=True)


def signal_before_the_commit(run, number):
    """The next write is signalled just before its commit, and then takes its time."""
    pending = [number]

    def observer(kind, path):
        if kind == "rename" and path.endswith("manifest.json") and pending:
            signal_group(pending.pop())
            time.sleep(0.3)

    watch(run, observer)


def loop(run, during, steps=5, **options):
    """Train, sending `during[step]` in the middle of a step. Returns how it ended, and what was durable by then."""
    state = marked()
    with tk.Checkpointer(run, state, **{"every": 100, **options}) as ckpt:
        try:
            for step in range(ckpt.resume().step + 1, steps + 1):
                state["weights"].fill_(step)
                signal_group(*during.get(step, ()))
                state["notes"]["mark"] = step
                ckpt.maybe_save(step)
        except tk.Preempted as stop:
            return (stop.step, stop.code), steps_in(run)
        ckpt.wait()
        return "finished", steps_in(run)


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("numbers", [[SIGTERM], [SIGTERM, SIGTERM], [SIGUSR1, SIGTERM], [SIGTERM, SIGUSR1]], ids=str)
def test_sigterm_saves_once_at_the_end_of_the_step_and_stops_when_durable(run, numbers, background):
    assert in_own_session(loop, run, {3: numbers}, background=background) == ((3, 143), [3])
    assert resumed_mark(run) == 3


@pytest.mark.parametrize(("every", "step", "kept"), [(100, 1, [1]), (2, 3, [2, 3]), (2, 4, [2, 4]), (None, 2, [2])])
def test_sigterm_is_heard_in_any_step_whatever_the_cadence(run, every, step, kept):
    assert in_own_session(loop, run, {step: [SIGTERM]}, every=every) == ((step, 143), kept)


def test_sigusr1_saves_and_goes_on(run):
    assert in_own_session(loop, run, {2: [SIGUSR1, SIGUSR1], 4: [SIGUSR1]}) == ("finished", [2, 4])
    assert resumed_mark(run) == 4


def signalled_again_while_writing(run, background):
    signal_before_the_commit(run, SIGTERM)
    return loop(run, {3: [SIGTERM]}, background=background)


@pytest.mark.parametrize("background", [True, False])
def test_a_second_sigterm_does_not_cut_the_last_save_short(run, background):
    assert in_own_session(signalled_again_while_writing, run, background) == ((3, 143), [3])


def test_the_signals_can_be_chosen(run):
    signals = {SIGUSR1: "stop", SIGUSR2: "save"}
    assert in_own_session(loop, run, {1: [SIGUSR2], 3: [SIGUSR1]}, signals=signals) == ((3, 128 + SIGUSR1), [1, 3])


@pytest.mark.parametrize("signals", [None, {}, {SIGUSR1: "stop"}], ids=str)
def test_a_signal_that_is_switched_off_kills_as_ever(run, signals):
    with pytest.raises(Died) as death:
        in_own_session(loop, run, {3: [SIGTERM]}, signals=signals)
    assert (death.value.exitcode, steps_in(run)) == (-SIGTERM, [])


@pytest.mark.parametrize("signals", [{SIGTERM: "exit"}, {SIGKILL: "stop"}, {"TERMINATE": "stop"}, [SIGTERM]], ids=str)
def test_signals_that_make_no_sense_are_refused(run, signals):
    before = signal.getsignal(SIGTERM)
    with pytest.raises(tk.UsageError):
        tk.Checkpointer(run, marked(), signals=signals)
    assert signal.getsignal(SIGTERM) == before


def with_earlier_handler(run, number):
    seen = []

    def earlier(number, frame):
        seen.append((number, steps_in(run)))

    signal.signal(number, earlier)
    loop(run, {3: [number]})
    return seen, signal.getsignal(number) is earlier


@pytest.mark.parametrize("number", [SIGTERM, SIGUSR1])
def test_an_earlier_handler_runs_once_the_save_is_durable_and_is_restored(run, number):
    assert in_own_session(with_earlier_handler, run, number) == ([(number, [3])], True)


def with_handler_that_exits(run):
    signal.signal(SIGTERM, lambda *_: os._exit(7))
    loop(run, {3: [SIGTERM]})


def test_an_earlier_handler_that_exits_cannot_tear_a_step(run):
    with pytest.raises(Died) as death:
        in_own_session(with_handler_that_exits, run)
    assert (death.value.exitcode, resumed_mark(run)) == (7, 3)


def handlers_after_closing(folder, order):
    before = [signal.getsignal(number) for number in (SIGTERM, SIGUSR1, SIGINT)]
    both = [tk.Checkpointer(folder / name, marked(), every=1) for name in "ab"]
    for index in order:
        both[index].close()
    return before, [signal.getsignal(number) for number in (SIGTERM, SIGUSR1, SIGINT)]


@pytest.mark.parametrize("order", [(1, 0), (0, 1)], ids=str)
def test_handlers_are_restored_in_whichever_order_two_checkpointers_close(tmp_path, order):
    before, after = in_new_process(handlers_after_closing, tmp_path, order)
    assert after == before


def test_a_checkpointer_works_off_the_main_thread(run):
    thread = threading.Thread(target=save_steps, args=(run, [1]), kwargs={"every": 1})
    thread.start()
    thread.join()
    assert steps_in(run) == [1]


def signalled_after_the_last_step(run, then_save):
    state = marked()
    mark(state, 1)
    with tk.Checkpointer(run, state, every=1) as ckpt:
        ckpt.maybe_save(1)
        state["weights"].fill_(2)
        signal_group(SIGTERM)
        if then_save:
            mark(state, 2)
            ckpt.save(2)
            raise AssertionError("save did not stop the job")


@pytest.mark.parametrize(("then_save", "kept"), [(True, [1, 2]), (False, [1])])
def test_a_pending_stop_is_raised_by_save_or_else_by_close_which_saves_nothing(run, then_save, kept):
    with pytest.raises(tk.Preempted) as stop:
        in_own_session(signalled_after_the_last_step, run, then_save)
    assert (stop.value.code, steps_in(run)) == (143, kept)


def only_ever_saves(run, background):
    signal_before_the_commit(run, SIGTERM)
    state = marked()
    mark(state, 1)
    with tk.Checkpointer(run, state, background=background) as ckpt:
        ckpt.save(1)
        time.sleep(20)
        os._exit(1)


@pytest.mark.parametrize("background", [True, False])
def test_a_script_that_only_calls_save_dies_of_sigterm_after_its_write_in_flight(run, background):
    try:
        in_own_session(only_ever_saves, run, background)
    except Died as death:
        status = death.exitcode
    except tk.Preempted as stop:
        status = stop.code
    assert status in (-SIGTERM, 143)
    assert resumed_mark(run) == 1


def never_saves(run):
    with tk.Checkpointer(run, marked()):
        signal_group(SIGTERM)
        time.sleep(20)


@pytest.mark.slow
def test_a_script_that_has_not_saved_yet_dies_of_sigterm(run):
    with pytest.raises(Died) as death:
        in_own_session(never_saves, run)
    assert (death.value.exitcode, steps_in(run)) == (-SIGTERM, [])


def with_workers(run, wrapped, at=None, early=False, accumulate=1):
    """Sum two epochs of batches, with SIGTERM to the whole group during batch `at`."""
    loader = DataLoader(torch.arange(24.0), batch_size=2, num_workers=2, persistent_workers=early)
    if early:
        list(loader)
    state = {"total": torch.zeros(()), "seen": {"batches": 0}}
    if wrapped:
        loader = state["data"] = tk.resumable(loader)
    with tk.Checkpointer(run, state, every=100) as ckpt:
        ckpt.resume()
        for _ in range(getattr(loader, "epoch", 0), 2):
            for batch in loader:
                state["total"] += batch.sum()
                if state["seen"]["batches"] + 1 == at:
                    preempt_from_outside()
                    time.sleep(0.3)  # for the workers' deaths, if they die, to be noticed within the step
                state["seen"]["batches"] += 1
                if state["seen"]["batches"] % accumulate == 0:
                    ckpt.maybe_save(state["seen"]["batches"] // accumulate)
    return state["total"].item()


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize(
    ("options", "batches"),
    [({}, 3), ({"accumulate": 10}, 10), ({"early": True}, 3)],
    ids=["one batch a step", "the step needs more batches", "workers older than the checkpointer"],
)
def test_sigterm_to_the_whole_group_saves_a_whole_step_despite_loader_workers(run, wrapped, options, batches):
    with pytest.raises(tk.Preempted) as stop:
        in_own_session(with_workers, run, wrapped, 3, **options)
    (info,) = tk.checkpoints(run)
    saved = tk.read(info.path)
    assert (stop.value.code, stop.value.step) == (143, info.step)
    assert (saved["seen"]["batches"], saved["total"]) == (batches, sum(range(2 * batches)))
    if wrapped:
        assert in_own_session(with_workers, run, wrapped, **options) == 2 * sum(range(24))


def loader_fails_first(run):
    loader = DataLoader(range(100), num_workers=1, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    with (
        collected_warnings() as messages,
        pytest.raises(tk.Preempted) as stop,
        tk.Checkpointer(run, marked(), every=1) as ckpt,
    ):
        ckpt.maybe_save(1)
        preempt_from_outside()
        time.sleep(0.3)
        list(batches)
    return stop.value.code, len(messages), steps_in(run)


@pytest.mark.slow
def test_if_dead_workers_end_the_step_the_job_is_still_preempted_and_the_last_checkpoint_stands(run):
    assert in_own_session(loader_fails_first, run) == (143, 1, [1])


def announce_and_sleep(ready):
    ready.set()
    time.sleep(20)


def terminate_a_child(run):
    with tk.Checkpointer(run, marked(), every=100) as ckpt:
        ready = multiprocessing.Event()
        child = multiprocessing.Process(target=announce_and_sleep, args=(ready,))
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        return child.exitcode, ckpt.maybe_save(1)


def test_other_forked_children_can_be_terminated_as_ever(run):
    assert in_own_session(terminate_a_child, run) == (-SIGTERM, False)


def interrupted(run, twice):
    """Ctrl-C arrives in mid-step, during a write. The second comes when that write turns out to hang."""
    signal.signal(SIGINT, signal.default_int_handler)
    save_steps(run, [1])
    leaving = threading.Event()

    def observer(kind, path):
        if kind == "create" and path.endswith("weights.safetensors"):
            leaving.wait()
            time.sleep(0.3)
            if twice:
                signal_group(SIGINT)
                time.sleep(600)

    watch(run, observer)
    state = marked()
    with tk.Checkpointer(run, state, keep=[tk.Last(1)], every=1) as ckpt:
        ckpt.resume()
        mark(state, 2)
        ckpt.maybe_save(2)
        state["weights"].fill_(3)
        try:
            signal_group(SIGINT)
            time.sleep(20)
        finally:
            leaving.set()


def durable_after_ctrl_c(run):
    with pytest.raises(KeyboardInterrupt):
        interrupted(run, twice=False)
    return steps_in(run)


def test_ctrl_c_finishes_the_write_in_flight_and_saves_nothing_more(run):
    assert in_own_session(durable_after_ctrl_c, run) == [2]
    assert resumed_mark(run) == 2


def as_script(call, run):
    script = f"import pathlib, sys, {__name__} as jobs; run = pathlib.Path(sys.argv[1]); jobs.{call}"
    options = {"cwd": Path(__file__).parents[2], "capture_output": True, "text": True, "timeout": 40}
    return subprocess.run([sys.executable, "-c", script, run], start_new_session=True, **options)


@pytest.mark.slow
def test_a_second_ctrl_c_abandons_the_write_and_leaves_the_run_whole(run):
    assert as_script("interrupted(run, twice=True)", run).returncode in (-SIGINT, 130)
    assert resumed_mark(run) == 1
    assert save_steps(run, [2], keep=[tk.Last(1)]) == 1
    assert [mark_of(tk.read(path)) for path in run.iterdir() if path.is_dir()] == [2]


@pytest.mark.slow
def test_a_preempted_script_exits_with_143_and_no_traceback(run):
    ended = as_script("with_workers(run, wrapped=True, at=3)", run)
    assert (ended.returncode, steps_in(run)) == (143, [3])
    assert "Traceback" not in ended.stderr


def terminate_a_worker(run):
    with tk.Checkpointer(run, marked(), every=100):
        batches = iter(DataLoader(range(100), num_workers=1))
        next(batches)
        (worker,) = multiprocessing.active_children()
        worker.terminate()
        worker.join(10)
        return worker.exitcode


def test_a_worker_can_still_be_terminated_by_its_parent(run):
    assert in_own_session(terminate_a_worker, run) == 0


def stop_two_checkpointers(folder):
    try:
        with (
            tk.Checkpointer(folder / "a", {"n": {}}, every=99) as a,
            tk.Checkpointer(folder / "b", {"n": {}}, every=99) as b,
        ):
            for step in range(1, 9):
                if step == 5:
                    signal.raise_signal(signal.SIGTERM)
                a.maybe_save(step)
                b.maybe_save(step)
    except tk.Preempted:
        return [[found.step for found in tk.checkpoints(folder / name)] for name in "ab"]


def test_each_of_two_checkpointers_saves_before_the_stop(tmp_path):
    assert in_new_process(stop_two_checkpointers, tmp_path) == [[5], [5]]
