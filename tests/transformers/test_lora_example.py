"""The example fine-tunes the public DistilGPT-2, loses its machine, and goes on from a mirror on an S3 server."""

import gc
import os
import runpy
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, DefaultFlowCallback

import torchkeep as tk
from tests import processes
from tests.sameness import assert_same

SCRIPT = Path(__file__).parents[2] / "examples" / "hugging_face" / "lora.py"


def run_script(*arguments, preempted_at=None):
    """Returns the steps that it trained."""
    steps = []

    def preempt(self, args, state, control, **kwargs):
        steps.append(state.global_step + 1)
        if steps[-1] == preempted_at:
            os.kill(os.getpid(), signal.SIGTERM)

    DefaultFlowCallback.on_step_begin = preempt
    sys.argv = [str(SCRIPT), "--steps=6", *map(str, arguments)]
    with suppress(tk.Preempted):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return steps


def preempt_and_resume(folder, mirror, options):
    os.environ.update(
        AWS_ACCESS_KEY_ID=options["key"],
        AWS_SECRET_ACCESS_KEY=options["secret"],
        AWS_ENDPOINT_URL=options["endpoint_url"],
    )
    gc.freeze()
    processes.fork_from_here()
    assert processes.in_new_process(run_script, folder / "unbroken") == [1, 2, 3, 4, 5, 6]
    assert processes.in_new_process(run_script, folder / "run", "--mirror", mirror, preempted_at=3) == [1, 2, 3]
    shutil.rmtree(folder / "run")
    export = ("--export", folder / "best")
    assert processes.in_new_process(run_script, folder / "run", "--mirror", mirror, *export) == [4, 5, 6]


@pytest.mark.slow
def test_it_is_preempted_resumes_from_the_mirror_and_exports_its_best_step(tmp_path, s3):
    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        pytest.skip(f"DistilGPT-2 cannot be downloaded: {error}")
    processes.Child(preempt_and_resume, tmp_path, s3.url(tmp_path.name), s3.options).result(400)

    assert_same(tk.read(tmp_path / "run")["model"], tk.read(tmp_path / "unbroken")["model"])
    best = tk.read(tk.find(tmp_path / "unbroken", "best"))["model"]
    exported = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "best").state_dict()
    assert len(best) == 12
    assert all(torch.equal(exported[name], weight) for name, weight in best.items())
    assert AutoTokenizer.from_pretrained(tmp_path / "best").pad_token == "<|endoftext|>"
