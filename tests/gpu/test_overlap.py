from unittest.mock import Mock

import pytest
import torch
from torch.utils.dlpack import to_dlpack

import torchkeep as tk
from tests.gpu.devices import imitation_only, record
from tests.overlapping import WIDTH, OverlapCases, addresses, clip, writer_held_back
from tests.processes import in_new_process


class TestOnAGpu(OverlapCases):
    device = "cuda"

    @imitation_only
    def test_the_weights_and_their_moments_are_copied_on_a_side_stream(self, run):
        with tk.Checkpointer(run, self.trained(), overlap=True) as ckpt, writer_held_back():
            record.bytes_copied_on_side_streams = 0
            ckpt.save(1)
            assert record.bytes_copied_on_side_streams == 2 * 3 * WIDTH * WIDTH * 4

    def test_a_write_of_one_element_around_torch_fails_the_save(self, run):
        state = self.trained()
        view = torch.from_dlpack(to_dlpack(state["model"][0].weight.detach()))
        with pytest.raises(tk.UsageError, match="changed during the copy"):  # noqa: SIM117
            with tk.Checkpointer(run, state, overlap=True) as ckpt, writer_held_back():
                ckpt.save(1)
                view[1, 1] = 7
                torch.cuda.synchronize()
        assert tk.find(run) is None

    @pytest.mark.parametrize("obstacle", ["a CUDA graph", "another allocator", "another stream"])
    def test_nothing_is_copied_late_where_a_move_is_not_safe(self, run, obstacle):
        assert not in_new_process(_is_moved_by_clipping, run, obstacle)


def _is_moved_by_clipping(run, obstacle):
    state = TestOnAGpu().trained()
    if obstacle == "another stream":
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
    elif obstacle == "another allocator":
        torch.cuda.memory_snapshot = Mock(side_effect=RuntimeError("cudaMallocAsync does not yet support snapshot"))
    elif record is None:
        graph, scratch = torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda")
        with torch.cuda.graph(graph):
            scratch = scratch + 1
    else:
        torch.cuda.memory_snapshot = lambda: [{"segment_pool_id": (0, 1)}]
    before = addresses(state)
    with tk.Checkpointer(run, state, overlap=True) as ckpt, writer_held_back():
        ckpt.save(1)
        clip(state)
    return addresses(state) != before
