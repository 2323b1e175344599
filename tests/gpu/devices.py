"""What the GPU tests share."""

import sys

import pytest
import torch

from tests.runs import network
from torchkeep.torch_private import has_cuda_context

record = getattr(sys.modules.get("tests.gpu.imitation"), "record", None)
"""What has happened on the imitation's devices, or `None` on a real GPU."""

imitation_only = pytest.mark.skipif(record is None, reason="only the imitation can show this")
two_devices = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def on_gpu(device="cuda", **options):
    model = network().to(device)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), **options)}


def train(state):
    """One step, whose batch and dropout are drawn on the model's device."""
    device = next(state["model"].parameters()).device
    loss = state["model"](torch.randn(8, 4, device=device)).square().mean()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return loss.item()


def devices_touched():
    return [index for index in range(torch.cuda.device_count()) if has_cuda_context(index)]
