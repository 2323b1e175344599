"""The changes that a restore is going to make, collected so that all can be checked before any is made."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Literal, NamedTuple, get_args

import torch

from torchkeep.errors import MismatchError, TorchkeepError, warn_inexact
from torchkeep.names import listed
from torchkeep.record import Record
from torchkeep.state.baseline import Baseline
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.report import LoadReport
from torchkeep.tensors import dtypes, raw, shards
from torchkeep.tensors.boxes import Box
from torchkeep.tensors.lazy import LazyTensor, Transfer
from torchkeep.tensors.read_steps import run_reads
from torchkeep.tree import Flattened, Instance, Saved, Trainable

Phase = Literal["module", "optimizer", "object", "value", "generator"]
PHASES: tuple[Phase, ...] = get_args(Phase)
"""The order in which actions run. Generators come last, because other load code may draw from them."""

ABSENT: Any = object()
"""Stands for a value that only the live state could have supplied."""


def live_or_absent(live: object) -> Any:
    """Return what stays in a place whose saved value cannot be restored."""
    if live is None:
        return ABSENT
    return live


class GroupSources(NamedTuple):
    """How the parameter groups of a live optimizer correspond to the saved ones."""

    saved_count: int
    sources: list[int | None]
    """For each live group, the position of the saved group that it continues, if there is one."""


class _Action(NamedTuple):
    path: str
    run: Callable[[], object]


class _Assignment(NamedTuple):
    path: str
    saved: LazyTensor | torch.Tensor
    live: torch.Tensor
    """Held so that no other tensor can come to have its address."""


class RestorePlan:
    """Holds the tensors to copy, the actions to run after that, and a report of what fits.

    The functions of `state.restore` fill a plan. Its caller then judges `report`, calls `transfer.verify()`, and only
    then calls `apply()`, which is the first thing to change anything live.

    Args:
        entries: The live state. With `None`, everything comes back as plain values on the CPU, as `read` returns it.
    """

    def __init__(
        self, report: LoadReport, entries: Mapping[str, Any] | None = None, gradients: GradientWatch | None = None
    ) -> None:
        self.report = report
        self.entries = entries
        self.gradients = gradients
        self.baseline = Baseline() if gradients is None else gradients.baseline
        self.transfer = Transfer()
        self.planned: dict[str, Any] = {}
        """The value for each path that is no tensor or number, for a `Reference` to find."""
        self.filled_objects: set[int] = set()
        """The ids of the plain objects that the entry in hand is to fill."""
        self.built: dict[object, Any] = {}
        """What has been made for a saved value, so that two references to it stay one object."""
        self.group_sources: dict[int, GroupSources] = {}
        """By the id of the optimizer, for its schedulers to follow."""
        self.matched_by: dict[str, str] = {}
        """For an optimizer whose state had no names, what stood in for them."""
        self.bucket_orders: list[tuple[Any, list[str]]] = []
        """Each DDP wrapper with the saved order of its buckets, which all ranks impose together after `apply`."""
        self.publishers: dict[object, Callable[[], object]] = {}
        """What makes a DeepSpeed engine use the tensors once they are copied. Other ranks wait in these calls."""
        self.engine_ranks: set[int] = set()
        """The ranks that have to make those calls together."""
        self.advice: dict[str, set[str]] = {}
        """Notes for the report, each of use only if one of these names ends up unexpected."""
        self.inexact: list[str] = []
        """Warnings for `apply` to give at its end, where one that the script has made an error cuts no load short."""
        self._casts: dict[tuple[torch.dtype, torch.dtype], list[str]] = {}
        self._actions: dict[Phase, list[_Action]] = {phase: [] for phase in PHASES}
        self._assignments: dict[Hashable, _Assignment] = {}

    def fill(self, source: LazyTensor, live: torch.Tensor, path: str) -> None:
        """Have `apply` overwrite a live tensor of the same shape."""
        self.transfer.into(source, live)
        self.note_cast(source, live, path)

    def refuse_untied(self, saved: object, live: object, path: str, skip_name: str | None = None) -> None:
        """Note that `saved` is to go into `live`, and refuse if different values are to go into the same memory.

        One of the two would be lost, and nothing says which, so this is an error even in a load that is not strict.
        Values are read only if two saved tensors with different hashes meet. Each rank compares its own part, so the
        caller has to pass the error on to the other ranks.

        Args:
            skip_name: The name under which `load_weights` could skip the tensor, if it belongs to a module.
        """
        if isinstance(saved, Trainable):
            saved = saved.tensor
        if not isinstance(live, torch.Tensor) or not isinstance(saved, (LazyTensor, torch.Tensor)):
            return
        first = self._assignments.setdefault(_memory_of(live), _Assignment(path, saved, live))
        if first.saved is saved or _have_same_values(first.saved, saved, live):
            return
        if skip_name is None:
            choice = "leave one of their entries out with without=[...]"
        elif self.entries:
            choice = (
                f"leave the entry out with without=[...] and choose one with load_weights(..., skip=[{skip_name!r}])"
            )
        else:
            choice = f"choose one with load_weights(..., skip=[{skip_name!r}])"
        raise MismatchError(
            f"The model ties {first.path} to {path}, and in {self.report.source} they differ. Untie them, or {choice}."
        )

    def note_cast(self, source: object, live: object, path: str) -> None:
        if not isinstance(live, torch.Tensor) or not isinstance(source, (LazyTensor, torch.Tensor)):
            return
        if source.dtype != live.dtype:
            self._casts.setdefault((source.dtype, live.dtype), []).append(path)

    def excuse_casts(self, paths: Collection[str]) -> None:
        """Forget the casts of tensors that another action restores exactly."""
        kept = {pair: [path for path in cast if path not in paths] for pair, cast in self._casts.items()}
        self._casts = {pair: cast for pair, cast in kept.items() if cast}

    def casts(self) -> list[str]:
        """Describe the tensors that change their dtype on the way in, with one line for each pair of dtypes."""
        return [
            f"cast from {dtypes.NAMES[saved_dtype]} to {dtypes.NAMES[live_dtype]}: {listed(paths, 3)}"
            for (saved_dtype, live_dtype), paths in self._casts.items()
        ]

    def then(self, phase: Phase, path: str, action: Callable[[], object]) -> None:
        """Have `apply` run the action once all tensors have been copied."""
        self._actions[phase].append(_Action(path, action))

    def load_by(self, phase: Phase, path: str, action: Callable[[], object]) -> None:
        """Report `path` as loaded, and have `apply` run the action that loads it."""
        self.report.loaded.append(path)
        self.then(phase, path, action)

    def report_wrong_kind(self, saved: object, live: object, path: str) -> None:
        if isinstance(saved, Saved | Instance):
            saved_kind = saved.kind
        elif isinstance(saved, Record):
            saved_kind = f"{saved.class_name}, pickled whole and not as its state_dict"
        elif isinstance(saved, LazyTensor | Flattened):
            saved_kind = "tensor"
        else:
            saved_kind = type(saved).__name__
        self.report.mismatched[path] = f"file {saved_kind}, now {type(live).__name__}"

    def apply(self) -> None:
        """Change the live state: copy the tensors in, and then run the actions, phase by phase."""
        loading = "the tensors"
        try:
            self._copy_tensors()
            with raw.untracked():
                for phase in PHASES:
                    for action in self._actions[phase]:
                        loading = action.path or "the model"
                        action.run()
        except Exception as error:
            message = (
                f"Loading {loading} from {self.report.source} failed ({type(error).__name__}: {error}). "
                "The state is now partly loaded: mend the cause, and load it again before training or saving."
            )
            if isinstance(error, TorchkeepError):
                raise type(error)(message) from error
            raise MismatchError(message) from error
        finally:
            # The actions refer back to this plan, which would keep its files open until a garbage collection.
            for actions in self._actions.values():
                actions.clear()
            self.publishers.clear()
        for message in self.inexact:
            warn_inexact(message)

    def _copy_tensors(self) -> None:
        try:
            self.transfer.apply()
        finally:  # a rank whose reading has failed must not leave the others waiting
            with raw.untracked():
                for publish in self.publishers.values():
                    publish()


def _memory_of(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for tied tensors. One that has no plain memory is tied only to itself."""
    is_plain_class = type(tensor) in shards.PLAIN_CLASSES
    if (is_plain_class and tensor.layout is torch.strided and not tensor.is_nested) or raw.can_fill(tensor):
        return raw.identity(tensor)
    return id(tensor)


def _have_same_values(one: LazyTensor | torch.Tensor, other: LazyTensor | torch.Tensor, live: torch.Tensor) -> bool:
    """Compare two saved tensors in the part of them that this rank would put into `live`."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor) and _memory_of(one) == _memory_of(other):
        return True
    if tuple(one.shape) != tuple(other.shape):
        return False
    if isinstance(one, LazyTensor) and isinstance(other, LazyTensor):
        hashes = one.stored_hashes()
        if hashes is not None and hashes == other.stored_hashes():
            return True
    boxes = [Box.whole(one.shape)]
    if shards.is_sharded(live) and tuple(one.shape) == live.shape:
        boxes = [box for box, _ in shards.boxes_of(live)]
    return all(_are_equal_in(box, one, other) for box in boxes)


def _are_equal_in(box: Box, one: LazyTensor | torch.Tensor, other: LazyTensor | torch.Tensor) -> bool:
    with raw.untracked():
        first = _read_part(one, box)
        second = _read_part(other, box).to(first.dtype)
    # By their bytes first, since a NaN does not equal itself.
    return _have_same_bytes(first, second) or torch.equal(first, second)


def _read_part(saved: Any, box: Box) -> torch.Tensor:
    """Return that part of a saved tensor, contiguous and on the CPU."""
    if isinstance(saved, LazyTensor):
        part = torch.empty(box.shape, dtype=saved.dtype, device=raw.CPU)
        run_reads(saved.reads(box, part))
        return part
    return box.of(shards.gathered(saved).to_dense()).cpu().resolve_conj().resolve_neg().contiguous()


def _have_same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    if not one.numel():
        return True
    return torch.equal(raw.tensor_of(raw.bytes_of(one), torch.uint8), raw.tensor_of(raw.bytes_of(other), torch.uint8))
