import torch

import torchkeep as tk
from tests.gpu.devices import imitation_only, record
from tests.overlapping import WIDTH, OverlapCases, addresses, clip, writer_held_back


class TestOnAGpu(OverlapCases):
    device = "cuda"

    @imitation_only
    def test_the_weights_and_their_moments_are_copied_on_a_side_stream(self, run):
        with tk.Checkpointer(run, self.trained(), overlap=True) as ckpt, writer_held_back():
            record.bytes_copied_on_side_streams = 0
            ckpt.save(1)
            assert record.bytes_copied_on_side_streams == 2 * 3 * WIDTH * WIDTH * 4

    def test_nothing_is_copied_late_once_there_is_a_cuda_graph(self, run, monkeypatch):
        state, scratch = self.trained(), torch.zeros(4, device="cuda")
        if record is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                scratch = scratch + 1
        else:
            monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: [{"segment_pool_id": (0, 1)}])
        before = addresses(state)
        with tk.Checkpointer(run, state, overlap=True) as ckpt, writer_held_back():
            ckpt.save(1)
            clip(state)
        assert addresses(state) == before
