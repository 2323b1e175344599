import logging
import random
import resource
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import contents, mark, mark_of, marked, resumed_mark, save_steps, steps_in, train, training
from tests.sameness import assert_same


@pytest.mark.parametrize("background", [True, False])
def test_the_state_at_the_call_is_stored_whatever_training_does_next(run, background):
    def at(step):
        return {"list": [[0]] + [[n] for n in range(step)], "array": np.full(9, step), "bytes": bytearray([step])}

    weights, extra = torch.zeros(2_000_000), at(0)
    with tk.Checkpointer(run, {"weights": weights, "extra": extra}, background=background) as ckpt:
        for step in range(4):
            ckpt.save(step)
            weights.data += 1
            extra["list"].append([step])
            extra["array"] += 1
            extra["bytes"][0] += 1
    assert steps_in(run) == [0, 1, 2, 3]
    for info in tk.checkpoints(run):
        stored = tk.read(info.path)
        assert stored["weights"].eq(info.step).all()
        assert_same(stored["extra"], at(info.step))


def test_the_state_may_grow_and_shrink_between_saves(run):
    extra, expected = {}, []
    with tk.Checkpointer(run, {"extra": extra}) as ckpt:
        for step, shapes in enumerate([[10], [300_000, 7], [], [(2, 3)], [(3, 2)], [3, 500_000]]):
            extra["tensors"] = [torch.randn(shape) for shape in shapes]
            expected.append(contents(extra))
            ckpt.save(step)
    assert_same([tk.read(info.path)["extra"] for info in tk.checkpoints(run)], expected)


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("steps", [0, 2])
def test_saving_changes_nothing_in_training(run, background, steps):
    state = training()
    train(state, steps)
    model = state["model"]
    model.drop.eval()
    model(torch.randn(2, 4)).sum().backward()

    def observe():
        return [
            contents([state, [p.grad for p in model.parameters()]]),
            [len(state["optimizer"].state), [module.training for module in model.modules()], torch.is_grad_enabled()],
            [random.getstate(), np.random.get_state(), torch.get_rng_state(), torch.get_num_threads()],
        ]

    before = observe()
    pending = model.fc.weight.square().sum()
    with tk.Checkpointer(run, state, keep=[tk.Last(1)], background=background) as ckpt:
        ckpt.resume()
        ckpt.save(1)
        ckpt.save(2)
    assert_same(observe(), before)
    pending.backward()  # Autograd refuses this if a parameter was written to.


def test_a_save_in_inference_mode_does_not_spoil_the_next(run):
    state = marked()
    with tk.Checkpointer(run, state) as ckpt:
        with torch.inference_mode():
            ckpt.save(1)
        mark(state, 2)
        ckpt.save(2)
    assert resumed_mark(run) == 2


def test_a_save_is_listed_after_wait_or_the_next_save(run):
    with tk.Checkpointer(run, marked()) as ckpt:
        ckpt.wait()
        ckpt.save(1)
        ckpt.save(2)
        assert steps_in(run)[0] == 1
        ckpt.wait()
        assert steps_in(run) == [1, 2]


def test_a_foreground_save_is_listed_when_it_returns(run):
    with tk.Checkpointer(run, marked(), background=False) as ckpt:
        ckpt.save(1)
        assert steps_in(run) == [1]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_leaving_by_an_exception_finishes_the_write_and_saves_nothing_more(run, error):
    state = marked()
    with pytest.raises(error), tk.Checkpointer(run, state, every=10) as ckpt:
        mark(state, 10)
        ckpt.maybe_save(10)
        mark(state, 11)
        ckpt.maybe_save(11)
        raise error
    assert [mark_of(tk.read(info.path)) for info in tk.checkpoints(run)] == [10]


def test_leaving_the_interpreter_finishes_the_write(run):
    script = (
        "import sys, torch, torchkeep as tk\n"
        "tk.Checkpointer(sys.argv[1], {str(n): torch.ones(3_000_000) for n in range(4)}).save(1)\n"
    )
    ended = subprocess.run([sys.executable, "-c", script, run], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert tk.read(tk.find(run).path)["3"].eq(1).all()


@pytest.mark.parametrize(
    ("done", "offered", "saved"),
    [
        ([], range(11), [5, 10]),
        ([], [3, 6, 9, 12, 12, 31, 34, 35], [6, 12, 31, 35]),
        ([], [5, 5], [5]),
        ([5], range(5, 11), [10]),
        ([7], range(8, 13), [10]),
    ],
    ids=str,
)
def test_a_save_is_due_when_a_multiple_has_been_crossed(run, done, offered, saved):
    save_steps(run, done)
    with tk.Checkpointer(run, marked(), every=5) as ckpt:
        ckpt.resume()
        assert [step for step in offered if ckpt.maybe_save(step) is True] == saved
    assert steps_in(run) == done + saved


def test_a_save_by_hand_does_not_shift_the_cadence(run):
    with tk.Checkpointer(run, marked(), every=5) as ckpt:
        ckpt.save(3)
        assert ckpt.maybe_save(5, epoch=1, metrics={"loss": 2.0})
    assert [(info.step, info.epoch, info.metrics) for info in tk.checkpoints(run)][1:] == [(5, 1, {"loss": 2.0})]


def test_nothing_is_due_without_a_cadence(run):
    with tk.Checkpointer(run, marked()) as ckpt:
        assert ckpt.maybe_save(1000) is False
    assert steps_in(run) == []


def test_a_step_lower_than_the_runs_last_is_refused(run):
    with tk.Checkpointer(run, marked()) as ckpt:
        ckpt.save(20)
        with pytest.raises(tk.UsageError, match="20"):
            ckpt.save(19)
    with pytest.raises(tk.UsageError, match="20"):
        save_steps(run, [1])
    assert steps_in(run, abandoned=True) == [20]


def test_a_closed_checkpointer_can_only_be_closed_again(run):
    ckpt = tk.Checkpointer(run, marked(), every=1)
    ckpt.close()
    ckpt.close()
    for call in (ckpt.resume, lambda: ckpt.save(1), lambda: ckpt.maybe_save(1)):
        with pytest.raises(tk.UsageError, match="closed"):
            call()


@pytest.mark.parametrize(
    "options",
    [
        *({"every": every} for every in (0, -5, 2.5, "5", True)),
        *({"keep": keep} for keep in (3, [3], "last", [tk.Last])),
        *({"directory": directory} for directory in (None, 3, "")),
        *({"state": state} for state in (None, [torch.ones(1)], {1: torch.ones(1)}, {"rng": torch.Generator()})),
    ],
    ids=lambda options: str(options)[:40],
)
def test_bad_constructor_arguments_are_refused(run, monkeypatch, options):
    monkeypatch.chdir(run.parent)
    with pytest.raises(tk.UsageError):
        tk.Checkpointer(**{"directory": run, "state": marked()} | options)


@pytest.mark.parametrize(
    "options",
    [
        *({"step": step} for step in (-1, 1.5, "1", None, True)),
        *({"epoch": epoch} for epoch in (-1, "1")),
        *({"metrics": metrics} for metrics in (0.5, {"loss": torch.ones(2)}, {"loss": object()}, {1: 0.5})),
    ],
    ids=lambda options: str(options)[:30],
)
@pytest.mark.parametrize("method", ["save", "maybe_save"])
def test_bad_save_arguments_are_refused_and_harm_no_later_save(run, method, options):
    with tk.Checkpointer(run, marked(), every=1) as ckpt:
        with pytest.raises(tk.UsageError, match=r"(?i)step|epoch|metric"):
            getattr(ckpt, method)(**{"step": 1} | options)
        ckpt.save(2)
    assert steps_in(run) == [2]


def limit_file_size(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard if size is None else size, hard))


def overflow(run, following, size):
    logged = threading.Event()
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: logged.set()
    logging.getLogger("torchkeep").addHandler(handler)
    state = marked()
    ckpt = tk.Checkpointer(run, state, keep=[tk.Last(1)], every=100, background=following is not None)
    ckpt.resume()
    limit_file_size(size)
    if following:
        ckpt.save(2)
        assert logged.wait(20), "the failure was not logged when it happened"
    with pytest.raises(tk.StorageError) as raised:
        getattr(ckpt, following or "save")(*[] if following in ("wait", "close") else [3])
    assert str(run) in str(raised.value)
    assert mark_of(tk.read(tk.find(run).path)) == 1
    if following != "close":
        limit_file_size(None)
        mark(state, 4)
        ckpt.save(4)
        ckpt.close()
        assert [path.name for path in run.iterdir() if path.is_dir()] == [tk.find(run, 4).path.name]


@pytest.mark.parametrize(
    ("following", "size"), [("wait", 4096), ("close", 4096), ("save", 5000), ("maybe_save", 100), (None, 5000)]
)
def test_a_failed_write_is_logged_then_raised_and_costs_no_checkpoint(run, following, size):
    save_steps(run, [1])
    in_new_process(overflow, run, following, size)


def overflow_and_leave(run, error):
    with tk.Checkpointer(run, marked()) as ckpt:
        limit_file_size(4096)
        ckpt.save(1)
        if error:
            raise error


@pytest.mark.parametrize(("error", "seen"), [(None, tk.StorageError), (ZeroDivisionError, ZeroDivisionError)])
def test_leaving_the_block_raises_a_failed_write_unless_that_would_hide_the_users_error(run, error, seen):
    with pytest.raises(seen):
        in_new_process(overflow_and_leave, run, error)
