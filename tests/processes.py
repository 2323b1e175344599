"""Run a test's function in a process of its own, so that nothing but the files carries over."""

import gc
import multiprocessing
import pickle
import traceback
import warnings

# The server has imported the libraries and nothing of the tests, which makes a new process cost milliseconds.
PRELOADED = [
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "numpy",
    "pytest",
    "rich.console",
    "typer",
    "torchkeep.training.checkpointer",
]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(PRELOADED)


class Died(Exception):
    """The process ended without an answer."""

    def __init__(self, exitcode):
        super().__init__(f"exit code {exitcode}")
        self.exitcode = exitcode


class Child:
    """A module-level function running in a new process. A `TorchkeepWarning` is an error there too."""

    def __init__(self, function, *args, **kwargs):
        self.answers, theirs = _CONTEXT.Pipe(duplex=False)
        self.process = _CONTEXT.Process(target=_answer, args=(theirs, pickle.dumps((function, args, kwargs))))
        self.process.start()
        theirs.close()

    def result(self, timeout=120):
        """Return what the function returned, or raise what it raised."""
        try:
            if not multiprocessing.connection.wait([self.answers, self.process.sentinel], timeout):
                raise TimeoutError(f"no answer in {timeout} s")
            try:
                answer = self.answers.recv_bytes() if self.answers.poll() else None
            except EOFError:
                answer = None
            self.process.join(timeout)
        finally:
            if self.process.is_alive():
                self.process.kill()
            self.answers.close()
        if answer is None:
            raise Died(self.process.exitcode)
        value, trace = pickle.loads(answer)
        if trace:
            raise value from RuntimeError(trace)
        return value


def in_new_process(function, *args, **kwargs):
    return Child(function, *args, **kwargs).result()


def fork_from_here():
    """Make this child's own children copies of it, so that what it has imported costs them nothing."""
    global _CONTEXT
    _CONTEXT = multiprocessing.get_context("fork")


def _answer(pipe, call):
    gc.freeze()  # a collection would write to every inherited object, and so copy all of the parent's memory
    import random

    import numpy as np
    import torch

    from torchkeep import TorchkeepWarning

    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("error", TorchkeepWarning)
    torch.set_num_threads(1)
    # Forked processes would share the server's generators, and hide a generator that was not restored.
    random.seed()
    np.random.seed()
    torch.seed()
    try:
        function, args, kwargs = pickle.loads(call)
        answer = pickle.dumps((function(*args, **kwargs), None))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            answer = pickle.dumps((error, trace))
            pickle.loads(answer)
        except Exception:
            answer = pickle.dumps((AssertionError(str(error)), trace))
    pipe.send_bytes(answer)
