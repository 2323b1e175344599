"""Each way to save, set up as well as its docs allow.

A saver is a context manager of `(state, directory)` that gives `save(step)`. That returns when training may go on,
with a function that returns once the checkpoint is as durable as this saver makes it.
"""

import ctypes
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from unittest import mock

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from benchmarks import disk, workload
from torchkeep import Checkpointer

OURS = "torchkeep"
OVERLAP = "torchkeep, overlap=True"
FLOOR = "floor: copy, raw write behind"
NO_SYNC = " (no sync)"


def done():
    pass


class Floor:
    """The least that any background save does: one copy into memory it already has, then one write."""

    def __init__(self, tensors):
        self.tensors = tensors
        # Each tensor starts on a cache line, where copying is quickest.
        lengths = [-(-tensor.nbytes // 64) * 64 for tensor in tensors]
        self.buffer = disk.aligned_buffer(sum(lengths))
        slots = torch.frombuffer(self.buffer, dtype=torch.uint8)[: sum(lengths)].zero_().split(lengths)
        self.copies = [
            slot[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for slot, tensor in zip(slots, tensors, strict=True)
        ]

    def copy(self):
        """On as many threads as torch has. `memmove` is quicker than `Tensor.copy_`."""
        moves = [
            (copy.data_ptr() + at, tensor.data_ptr() + at, min(2 * disk.PIECE, tensor.nbytes - at))
            for copy, tensor in zip(self.copies, self.tensors, strict=True)
            for at in range(0, tensor.nbytes, 2 * disk.PIECE)
        ]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(ctypes.memmove, *zip(*moves, strict=True)))


@contextmanager
def floor(state, directory):
    raw, direct = Floor(workload.tensors(state)), disk.takes_direct_io(directory)
    with ThreadPoolExecutor(1) as behind:

        def save(step):
            raw.copy()
            return behind.submit(disk.write, directory / str(step), raw.buffer, direct=direct, threads=4).result

        yield save


@contextmanager
def torchkeep(state, directory, **options):
    with Checkpointer(directory, state, **options) as ckpt:

        def save(step):
            ckpt.save(step)
            return ckpt.wait

        yield save


@contextmanager
def torch_save(state, directory, *, sync):
    def save(step):
        torch.save(workload.state_dicts(state), directory / str(step))
        if sync:
            disk.sync(directory / str(step))
        return done

    yield save


@contextmanager
def safetensors_file(state, directory):
    def save(step):
        safetensors.torch.save_file(workload.flat(state), directory / str(step))
        disk.sync(directory / str(step))
        return done

    yield save


def _writer(path):
    return dcp.FileSystemWriter(path, thread_count=min(os.cpu_count(), 8))


@contextmanager
def dcp_save(state, directory):
    def save(step):
        dcp.save(workload.state_dicts(state), storage_writer=_writer(directory / str(step)))
        return done

    yield save


@contextmanager
def dcp_async(state, directory, **options):
    def save(step):
        begun = dcp.async_save(workload.state_dicts(state), storage_writer=_writer(directory / str(step)), **options)
        return getattr(begun, "upload_completion", begun).result

    yield save


@contextmanager
def dcp_with_stager(state, directory, *, in_process):
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    on_gpu = workload.tensors(state)[0].is_cuda
    # Staging must be over before the optimizer's next step, so it counts as blocking.
    stager = DefaultStager(StagingOptions(on_gpu, in_process, False, on_gpu))
    kind = AsyncCheckpointerType.PROCESS if in_process else AsyncCheckpointerType.THREAD
    try:
        with dcp_async(state, directory, async_stager=stager, async_checkpointer_type=kind) as save:
            yield save
    finally:
        stager.close()


@contextmanager
def torchsnapshot(state, directory):
    from torchsnapshot import Snapshot

    yield lambda step: Snapshot.async_take(str(directory / str(step)), state).wait


@contextmanager
def torch_checkpointing(state, directory):
    from torch_checkpointing import CheckpointManager
    from torch_checkpointing.config import AsyncCheckpointSaverConfig
    from torch_checkpointing.staging import CheckpointStagerConfig
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    # Staging must be over before the optimizer's next step, so it counts as blocking.
    saving = AsyncCheckpointSaverConfig(staging_config=CheckpointStagerConfig(use_async_staging=False))
    storage = LocalFileSystemStorageConfig(use_direct_io=False)  # ext4 refuses its direct writes
    manager = CheckpointManager.Config(save=saving, storage_config=storage).build()
    try:
        yield lambda step: manager.save(str(directory / str(step)), workload.state_dicts(state)).result
    finally:
        manager.close()


@contextmanager
def group_of_one():
    """DCP's process mode needs a process group, and an address for its child's."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK="0", WORLD_SIZE="1"):
        dist.init_process_group("gloo")
        try:
            yield
        finally:
            with suppress(AssertionError):
                dist.destroy_process_group()


SAVERS = {
    OURS: torchkeep,
    OVERLAP: partial(torchkeep, overlap=True),
    FLOOR: floor,
    "torch.save" + NO_SYNC: partial(torch_save, sync=False),
    "torch.save + fsync": partial(torch_save, sync=True),
    "safetensors + fsync": safetensors_file,
    "dcp.save": dcp_save,
    "dcp.async_save": dcp_async,
    "dcp.async_save, reused stager": partial(dcp_with_stager, in_process=False),
    "dcp.async_save, process mode": partial(dcp_with_stager, in_process=True),
}
if find_spec("torchsnapshot"):
    SAVERS["torchsnapshot, async" + NO_SYNC] = torchsnapshot
if find_spec("torch_checkpointing"):
    SAVERS["torch_checkpointing" + NO_SYNC] = torch_checkpointing

KEEP_BUFFERS = ("torchkeep", "stager", "process", "torch_checkpointing")
"""Savers with one of these in their label are timed from their second save on."""
