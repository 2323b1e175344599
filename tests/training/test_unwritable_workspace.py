"""A workspace on a disk that is full or read-only when the job starts."""

import errno
import io
import os
import sys
from contextlib import redirect_stderr

import pytest

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import collected_warnings, mark, marked, save_steps

CODES = [errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EACCES]


def refuse_writes(directory, code):
    """Nothing in the directory can be made or opened for writing, until the list that is returned is emptied."""
    codes = [code]

    def audit(event, args):
        opens_to_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        makes_a_folder = event == "os.mkdir" and not os.path.exists(args[0])
        if codes and (opens_to_write or makes_a_folder) and str(args[0]).startswith(str(directory)):
            raise OSError(code, os.strerror(code), str(args[0]))

    sys.addaudithook(audit)
    return codes


def start_and_mend(directory, code):
    """Returns the step and the mark that were resumed, the warnings of the `Run`, and the console."""
    codes, state = refuse_writes(directory, code), marked()
    with redirect_stderr(io.StringIO()) as console:
        with collected_warnings() as messages:
            run = tk.Run(directory, config={"lr": 2})
        run.log.info("first line")
        with collected_warnings(), run.checkpointer(state) as ckpt:
            resumed = ckpt.resume().step, state["notes"]["mark"]
            codes.clear()
            mark(state, 9)
            ckpt.save(9)
        run.log.info("second line")
    return resumed, messages, console.getvalue()


@pytest.mark.parametrize("code", CODES, ids=errno.errorcode.get)
@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_run_warns_resumes_and_writes_again_once_it_can(run, code, has_checkpoints):
    if has_checkpoints:
        save_steps(run / "checkpoints", [3])
    resumed, (about_log, about_config), console = in_new_process(start_and_mend, run, code)

    assert resumed == ((3, 3) if has_checkpoints else (0, None))
    assert os.strerror(code) in about_log and str(run / "logs" / "rank0.log") in about_log
    assert os.strerror(code) in about_config and "config.yaml" in about_config
    assert "first line" in console and "Traceback" not in console
    assert "second line" in (run / "logs" / "rank0.log").read_text()
    assert (tk.find(run).step, tk.find(run).config) == (9, {"lr": 2})


def ids_on_a_read_only_disk(directory):
    refuse_writes(directory, errno.EROFS)
    with collected_warnings() as messages:
        ids = {tk.Run(directory).id for _ in range(2)}
    return ids, [message for message in messages if "run-id.txt" in message]


def test_an_id_that_cannot_be_stored_is_steady_and_warned_of(run):
    ids, messages = in_new_process(ids_on_a_read_only_disk, run)
    assert (len(ids), len(messages)) == (1, 2)


def log_to_a_disk_that_fills(directory):
    with redirect_stderr(io.StringIO()) as console:
        run = tk.Run(directory)
        refuse_writes(directory, errno.ENOSPC)
        for number in range(3):
            run.log.info("line %d", number)
    return console.getvalue()


def test_lost_lines_are_reported_once(run):
    console = in_new_process(log_to_a_disk_that_fills, run)
    assert [console.count(text) for text in ("No space left", "INFO line", "Traceback")] == [1, 3, 0]


def fit_with_each_logger(directory, spare):
    """Four steps on a sound disk, and then four more for each logger on a read-only one."""
    from tests.lightning.test_building import config
    from torchkeep.lightning import fit

    fit(config(), directory, overrides=["lightning.logger=null"])
    refuse_writes(directory, errno.EROFS)
    always = ["lightning.trainer.log_every_n_steps=1", f"lightning.callbacks.model_checkpoint.params.spare={spare}"]
    with collected_warnings() as messages:
        for logger, steps in [("tensorboard", 8), ("csv", 12)]:
            own = [f"lightning.logger={logger}", f"lightning.trainer.max_steps={steps}"]
            fit(config(), directory, overrides=always + own)
    return "\n".join(messages)


@pytest.mark.slow
def test_a_built_trainer_resumes_and_trains_on_without_its_logger(run, tmp_path):
    pytest.importorskip("lightning")
    messages = in_new_process(fit_with_each_logger, run, tmp_path / "spare")
    assert "goes on without the TensorBoardLogger" in messages
    assert "goes on without the CSVLogger" in messages
    before, after = tk.find(run), tk.find(tmp_path / "spare")
    assert (before.step, after.step) == (4, 12)
