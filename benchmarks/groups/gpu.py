"""What a save of a state on a GPU costs, beside one copy to pinned memory. It never runs on the tests' imitation."""

import sys
from functools import partial
from statistics import median

import torch

from benchmarks import peers, workload
from benchmarks.measure import interleave, stopwatch
from benchmarks.peers import OURS, OVERLAP
from benchmarks.report import Table, Target, ratio

PINNED = "floor: copy to pinned memory"
PASSES = 4  # of a full context in each step, so that a step takes longer than the copy, as in a real run


def run(setup):
    if not torch.cuda.is_available():
        print("  skipped: there is no CUDA device", file=sys.stderr)
        return []
    state = workload.trained(setup.size, "cuda")
    tensors = [tensor for tensor in workload.tensors(state) if tensor.is_cuda]
    pinned = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]

    def timed_step():
        elapsed = stopwatch()
        workload.train_step(state, setup.size.context, PASSES)
        torch.cuda.synchronize()
        return elapsed()

    def copy(directory):
        elapsed = stopwatch()
        torch._foreach_copy_(pinned, tensors, non_blocking=True)
        torch.cuda.synchronize()
        return dict.fromkeys([("blocked", PINNED), ("lost", PINNED)], elapsed())

    def contender(label, directory):
        with peers.SAVERS[label](state, directory) as save:
            save(1)()
            usual = median(timed_step() for _ in range(3))
            elapsed = stopwatch()
            finish = save(2)
            blocked = elapsed()
            lost = blocked + timed_step() - usual
            finish()
        return {("blocked", label): blocked, ("lost", label): lost}

    labels = [OURS, OVERLAP, "torch.save + fsync", "dcp.async_save", "dcp.async_save, reused stager"]
    timed_step()
    samples = interleave(setup, [copy, *(partial(contender, label) for label in labels)])
    blocked = Target("GPU, blocked: torchkeep / pinned copy", ratio(samples["blocked"], OURS, PINNED), at_most=1.1)
    lost = Target("GPU, lost: with overlap / pinned copy", ratio(samples["lost"], OVERLAP, PINNED), at_most=0.2)
    return [
        Table("GPU, time blocked", "ms", samples["blocked"], [blocked]),
        Table("GPU, time lost up to the end of the next step", "ms", samples["lost"], [lost]),
    ]
