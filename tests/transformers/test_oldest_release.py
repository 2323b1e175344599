"""The other tests here use the newest transformers. This one runs some of them with the oldest that is supported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchkeep.transformers.trainer_private import OLDEST_TRANSFORMERS

FOLDER = Path(sys.prefix, "oldest-transformers")
CHOSEN = "plain or accumulation or epochs or early_stopping or handed_back or right_batch or best_step or signal"


@pytest.mark.slow
@pytest.mark.skipif(not FOLDER.is_dir(), reason="`make test` installs the oldest supported transformers")
def test_the_oldest_supported_transformers():
    assert list(FOLDER.glob(f"transformers-{OLDEST_TRANSFORMERS}.0.dist-info"))
    path = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parent, "-k", CHOSEN]
    # The newest huggingface_hub has a plugin for pytest, which the older one in the folder lacks.
    environment = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
