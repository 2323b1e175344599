"""Beside a live job, the process that comes second is the one that is refused."""

import shutil

import pytest

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.processes import in_new_process
from tests.runs import collected_warnings, files_in, marked, save_steps, steps_in
from torchkeep.catalog import writer_lock


def _as_second(function, *args, **options):
    writer_lock._SECONDS_FOR_LOCK = 0.05  # noqa: SLF001
    return function(*args, **options)


def second(function, *args, **options):
    return in_new_process(_as_second, function, *args, **options)


def score_by_saving(run, **options):
    with tk.Checkpointer(run, marked(), **options) as ckpt:
        ckpt.resume(10)
        ckpt.maybe_save(10, metrics={"loss": 1})
        ckpt.save(10, metrics={"acc": 0.9})


def test_a_second_writer_and_a_rewind_are_refused_and_change_nothing(run, tmp_path):
    with tk.Checkpointer(run, marked(), background=False) as ckpt:
        ckpt.save(10)
        ckpt.save(20)
        before = files_in(tmp_path)
        with pytest.raises(tk.StorageError, match=r"Another job is writing.*torchkeep.report"):
            second(score_by_saving, run, spare=tmp_path / "spare")
        with pytest.raises(tk.StorageError, match="Stop that job first"):
            second(tk.rewind, run, 10)
        assert second(torchkeep, "rewind", run, 10).status == 2
        with pytest.raises(tk.StorageError, match="of this process"):
            tk.rewind(run, 10)
        assert files_in(tmp_path) == before
        assert second(save_steps, run, []) == 20  # a resume only reads
        ckpt.save(30)
    assert steps_in(run) == [10, 20, 30]
    assert second(save_steps, run, [40]) == 30


def test_a_job_has_the_run_from_its_first_step_and_not_from_its_resume(run):
    save_steps(run, [10])
    with tk.Checkpointer(run, marked(), every=100) as ckpt:
        ckpt.resume()
        assert second(save_steps, run, [20]) == 10
        ckpt.resume()
        assert not ckpt.maybe_save(21)
        with pytest.raises(tk.StorageError, match="Another job"):
            second(save_steps, run, [30])


def test_the_job_keeps_the_run_whatever_else_its_process_does_there(run, tmp_path):
    with tk.Checkpointer(run, marked(), background=False) as ckpt:
        ckpt.save(10)
        shutil.copytree(run, tmp_path / "backup")  # closing the lock's file drops the lock, until the next save
        ckpt.save(20)
        save_steps(run, [30])
        with pytest.raises(tk.StorageError, match="Another job"):
            second(save_steps, run, [40])


def test_a_checkpointer_that_is_dropped_unclosed_lets_go_of_the_run(run):
    for step in (10, 20):  # a notebook's cell, run twice
        ckpt = tk.Checkpointer(run, marked(), background=False)
        ckpt.resume()
        ckpt.save(step)
    ckpt.close()
    assert tk.rewind(run, 10).step == second(save_steps, run, [11]) == 10


def _resume_quietly(run, mirror):
    with collected_warnings():
        return save_steps(run, [], mirror=mirror)


def test_a_resume_beside_a_job_brings_in_no_work_that_would_stop_it(run, tmp_path):
    save_steps(run, [10], mirror=tmp_path / "mirror")
    save_steps(tmp_path / "elsewhere", [100], mirror=tmp_path / "mirror")
    with tk.Checkpointer(run, marked(), background=False) as ckpt:
        ckpt.resume()
        ckpt.save(11)
        assert second(_resume_quietly, run, tmp_path / "mirror") == 100
        ckpt.save(12)
    assert steps_in(run) == [10, 11, 12]
