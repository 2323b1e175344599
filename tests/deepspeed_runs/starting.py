"""Real DeepSpeed on a CPU, in ranks of their own. The tests' own process never imports it.

`make test` installs it in a folder that only these ranks look into. Accelerate and Lightning import it wherever they
can, which would slow and alter every other test.
"""

import gc
import importlib.util
import logging
import multiprocessing
import os
import pickle
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from tests.ranks import end_with_parent, on_ranks

FOLDER = Path(sys.prefix) / "deepspeed"
IS_INSTALLED = (FOLDER / "deepspeed").is_dir() or importlib.util.find_spec("deepspeed") is not None

needs_deepspeed = pytest.mark.skipif(
    not IS_INSTALLED, reason="DeepSpeed is not installed; `make deepspeed` tries to install it"
)


def with_deepspeed(count, function, *args, **kwargs):
    """As `on_ranks`, in ranks where `import deepspeed` works. The function has to be one of a module."""
    return _launcher().submit(_launch, count, pickle.dumps((function, args)), kwargs).result()


@cache
def _launcher():
    """A process that imports DeepSpeed once, which takes seconds, and then forks the ranks of each test."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), initializer=_prepare_launcher)


def _prepare_launcher():
    threading.Thread(target=end_with_parent, daemon=True).start()
    mock.patch("tests.processes._CONTEXT", multiprocessing.get_context("fork")).start()
    import_deepspeed()
    importlib.import_module("torch._inductor.compile_fx")  # as the first engine with ZeRO would
    gc.freeze()  # DeepSpeed collects garbage often, which would copy all of this into each rank


def _launch(count, call, kwargs):
    # Only now is the test's module imported, since a library that it imports may look for DeepSpeed just once.
    function, args = pickle.loads(call)
    return on_ranks(count, _after_starting, function, args, **kwargs)


def _after_starting(function, args, **kwargs):
    start_deepspeed()
    return function(*args, **kwargs)


def start_deepspeed():
    """Import DeepSpeed, connect it to this rank's process group, and return it."""
    deepspeed = import_deepspeed()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
    return deepspeed


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__ = {}  # or it would compile C++ for minutes
    # It refuses fp16 on a processor without instructions for that, where torch computes it all the same.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


def engine_config(stage, precision="fp32", accumulation=1, **zero_options):
    """A config for `deepspeed.initialize`, which also needs an optimizer of `torch.optim`."""
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # The usual buckets are of half a billion elements each.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000, **zero_options},
    }
    if precision != "fp32":
        config[precision] = {"enabled": True}
    return config
