"""What the fork server imports with `--tiny`, where importing it all in each new process would take most of the time.

A real measurement does without, since its processes must be like a script's.
"""

import gc
import importlib
from contextlib import suppress

from tests.deepspeed_runs import starting

LIBRARIES = [
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torchkeep.training.checkpointer",
    "s3fs",
    "peft",
    "torchao",
    "bitsandbytes",
    "transformers.models.llama.modeling_llama",
]

if starting.IS_INSTALLED:
    starting.import_deepspeed()
for name in LIBRARIES:
    with suppress(ImportError):
        importlib.import_module(name)
gc.freeze()
