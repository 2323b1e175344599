"""How long a save of a state on a GPU blocks, beside one copy to pinned memory."""

import sys
from functools import partial

import torch

from benchmarks import peers, workload
from benchmarks.measure import interleave, stopwatch
from benchmarks.report import Table, Target, ratio

PINNED = "floor: copy to pinned memory"


def run(setup):
    if not torch.cuda.is_available():
        print("  skipped: there is no CUDA device", file=sys.stderr)
        return []
    state = workload.trained(setup.size, "cuda")
    tensors = [tensor for tensor in workload.tensors(state) if tensor.is_cuda]
    pinned = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]

    def copy(directory):
        elapsed = stopwatch()
        torch._foreach_copy_(pinned, tensors, non_blocking=True)
        torch.cuda.synchronize()
        return {("blocked", PINNED): elapsed()}

    def contender(label, directory):
        with peers.SAVERS[label](state, directory) as save:
            save(1)()
            elapsed = stopwatch()
            finish = save(2)
            blocked = elapsed()
            finish()
        return {("blocked", label): blocked}

    labels = [peers.OURS, "torch.save + fsync", "dcp.async_save", "dcp.async_save, reused stager"]
    torch.cuda.synchronize()
    samples = interleave(setup, [copy, *(partial(contender, label) for label in labels)])["blocked"]
    target = Target("GPU, blocked: torchkeep / pinned copy", ratio(samples, peers.OURS, PINNED), at_most=1.1)
    return [Table("GPU, time blocked", "ms", samples, [target])]
