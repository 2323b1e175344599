import os

# The imitation would change every other test in its process. `tests/test_gpu_suite.py` runs these in one of their own.
if "TORCHKEEP_GPU_SUITE" not in os.environ:
    collect_ignore_glob = ["test_*.py"]
