"""The part of a snapshot that is copied behind the next forward and backward pass, for `overlap=True`.

A checkpoint holds the values from the call to `save`, and three things keep that true:

1. Every optimizer's step waits for the copy.
2. Each source has a copy-on-write clone until then. If the script writes to the source first, torch moves it to new
   memory, and the memory that is being copied stays as it was.
3. A write through an address that was taken earlier goes around torch. Each tensor is compared before and after the
   copy to notice one, and the save then fails. That is by a checksum on a GPU, and by a sample on the CPU, where a
   checksum would take half as long as the copy.
"""

import inspect
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from torchkeep import torch_private
from torchkeep.errors import UsageError
from torchkeep.names import listed
from torchkeep.tensors import fingerprints, raw

_WORD = torch.int64.itemsize

_unsettled: set["LateCopy"] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unsettled.clear)


class TensorCopy(NamedTuple):
    path: str
    target: torch.Tensor
    source: torch.Tensor


def can_wait(source: torch.Tensor) -> bool:
    """Return whether a clone would keep the tensor's values safe from the script until they are copied."""
    if source.is_cuda:
        # Torch moves a tensor to the current device, whichever it is on.
        is_in_place = source.device.index == torch.cuda.current_device()
        is_whole_words = source.nbytes % _WORD == source.storage_offset() * source.itemsize % _WORD == 0
        is_plain = is_in_place and is_whole_words and source.is_contiguous() and not source.is_conj()
    else:
        is_plain = raw.is_plain_memory(source)
    if not is_plain or not source.untyped_storage().resizable():  # as after `numpy()`, whose view goes around torch
        return False
    try:
        torch_private.lazy_clone(source)
    except RuntimeError:  # the memory is not torch's own, or is shared with other processes
        return False
    return True


def gpu_can_wait() -> bool:
    """Return whether it is safe for torch to move a GPU's tensor."""
    if torch.cuda.current_stream() != torch.cuda.default_stream():  # where it moves them, with no other stream waiting
        return False
    try:
        segments = torch.cuda.memory_snapshot()
    except RuntimeError:  # another allocator than torch's own
        return False
    # A CUDA graph has a pool of its own. It keeps addresses, and would go on using a tensor's old one.
    return all(tuple(segment["segment_pool_id"]) == (0, 0) for segment in segments)


def settle_those_of_this_thread() -> None:
    """Call this before looking at live tensors' addresses, which would move those that still have a clone."""
    for late_copy in list(_unsettled):
        if late_copy.thread is threading.current_thread():
            late_copy.settle()


class LateCopy:
    """Copies tensors that `can_wait`. A GPU's start at once on a stream of their own, and the CPU's at `finish`.

    Args:
        changed_early: Gains the paths of tensors that did not wait for the next step, which the next save copies at
            once.
    """

    def __init__(self, copies: Sequence[TensorCopy], changed_early: set[str]) -> None:
        self._copies, self._changed_early = copies, changed_early
        self.thread = threading.current_thread()
        self._lock = threading.Lock()
        self._is_finished = False
        self._failure: Exception | None = None
        sources = [copy.source for copy in copies]
        self._samples = fingerprints.of_samples(sources)
        self._checksums = _checksums(sources)

        # To ask for a tensor's address counts as a write, so all that is done before the cloning.
        self._addresses = [source.data_ptr() for source in sources]
        self._memmoves = raw.memmove_jobs((copy.target, copy.source) for copy in copies if copy.source.is_cpu)
        on_gpu = [copy for copy in copies if copy.source.is_cuda]
        self._stream = _side_stream(on_gpu[0].source.device) if on_gpu else None
        with self._on_own_stream():
            for copy in on_gpu:
                copy.target.copy_(copy.source, non_blocking=True)
        self._clones = [torch_private.lazy_clone(source) for source in sources]
        _make_steps_wait()
        _unsettled.add(self)

    def finish(self) -> None:
        """Return once the targets are filled. The first thread to call this does the work."""
        with self._lock:
            if self._is_finished:
                return
            try:
                raw.run_memmoves(self._memmoves, beside_training=True)
                with self._on_own_stream():
                    if self._stream is not None:
                        self._stream.synchronize()
                    self._compare()
            except Exception as error:  # it fails the save, and not the step that happened to wait
                self._failure = error
            self._is_finished = True

    def raise_if_wrong(self) -> None:
        self.finish()
        if self._failure is not None:
            raise self._failure

    def settle(self) -> None:
        """Finish, and drop the clones, after which a write moves nothing.

        This is for the training thread alone: it may be reading the old memory of a tensor that has just moved.
        """
        self.finish()
        with self._lock:
            self._clones.clear()
            for copy, address in zip(self._copies, self._addresses, strict=True):
                with suppress(RuntimeError):  # torch has no address for a tensor that was resized while it had a clone
                    if copy.source.data_ptr() != address:
                        self._changed_early.add(copy.path)
            self._copies, self._addresses = [], []
        _unsettled.discard(self)

    def _compare(self) -> None:
        copied = fingerprints.of_samples([copy.target for copy in self._copies])
        # The sources count too, since a write may have reached the samples only after they were copied.
        left = fingerprints.of_samples(self._clones)
        checksums = _checksums(self._clones)
        changed = [
            copy.path
            for at, copy in enumerate(self._copies)
            if not (self._samples[at] == copied[at] == left[at] and self._checksums[at] == checksums[at])
        ]
        if changed:
            self._changed_early.update(changed)
            raise UsageError(
                f"{listed(changed, 3)} changed during the copy, by a write that goes around torch, so that step is not "
                "saved. Leave overlap=True out, or call wait() before such a write."
            )

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
        else:
            with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
                yield


def _checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return the sum of the words of each tensor that is on a GPU, and 0 for the others."""
    on_gpu = [tensor.view(-1).view(torch.int64).sum() for tensor in tensors if tensor.is_cuda]
    sums = iter(torch.stack(on_gpu).tolist() if on_gpu else ())
    return [next(sums) if tensor.is_cuda else 0 for tensor in tensors]


@cache
def _side_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)


@cache
def _make_steps_wait() -> None:
    """The hook is on all optimizers, since one that is not in the state may still change its weights."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A compiled step cannot wait. It moves its tensors once, and they are copied at once from then on.
    if torch.compiler.is_compiling() or not _unsettled:
        return None
    # A closure is the forward and backward pass, so the wait comes after it.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _then_settling(kwargs["closure"])}
    if len(args) == 2 and callable(args[1]) and list(inspect.signature(optimizer.step).parameters) == ["closure"]:
        return (args[0], _then_settling(args[1])), kwargs
    _settle_all()
    return None


def _then_settling(closure: Callable[..., Any]) -> Callable[..., Any]:
    def run_and_settle(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _settle_all()
        return loss

    return run_and_settle


def _settle_all() -> None:
    for late_copy in list(_unsettled):
        late_copy.settle()
