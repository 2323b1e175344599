"""Runs the GPU suite, in a process of its own. The arguments go to pytest."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import processes

CANNOT_RUN = 77
_IMITATION = "tests.gpu.imitation"
_DESCRIBE_TORCH = "import torch; print(torch.__version__, torch.version.cuda, torch.cuda.is_available())"


def main():
    # The imitation has to come before torch, so another process finds out whether it is needed.
    version, cuda_version, has_gpu = subprocess.check_output([sys.executable, "-c", _DESCRIBE_TORCH], text=True).split()
    if has_gpu == "False":
        if not (
            cuda_version == "None" and version.startswith("2.13.") and sys.platform == "linux" and shutil.which("g++")
        ):
            print("There is no CUDA device, and the imitation needs Linux, g++ and the CPU wheel of torch 2.13.")
            return CANNOT_RUN
        importlib.import_module(_IMITATION)
        processes.PRELOADED.insert(0, _IMITATION)
    os.environ["TORCHKEEP_GPU_SUITE"] = "1"
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # or matrix products are not repeatable
    status = pytest.main([str(Path(__file__).parent), *sys.argv[1:]])
    if has_gpu == "True":
        print(f"This ran on a real GPU: {importlib.import_module('torch').cuda.get_device_name()}, torch {version}.")
    else:
        print("This ran on an IMITATION of CUDA, and not on a GPU.")
    return status


sys.exit(main())
