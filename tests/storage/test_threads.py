import signal
import threading
import time

import pytest

from tests.processes import in_new_process
from torchkeep.storage.threads import run_all


def _interrupt_the_wait_for_a_job():
    has_begun, ended = threading.Event(), []

    def job():
        if threading.current_thread() is threading.main_thread():
            has_begun.wait()
            return
        if has_begun.is_set():  # this thread was quick, and got both
            return
        has_begun.set()
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        ended.append(True)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run_all([job, job], threads=2)
    return bool(ended)


def test_a_ctrl_c_leaves_no_job_writing_to_memory_that_is_about_to_be_freed():
    assert in_new_process(_interrupt_the_wait_for_a_job)
