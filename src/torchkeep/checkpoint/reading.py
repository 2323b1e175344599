"""`read` and `load_weights`: a checkpoint's contents as plain values, or its weights in a model."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from torchkeep.catalog.listing import CheckpointInfo, StoredCheckpoint
from torchkeep.checkpoint.opening import OpenedCheckpoint, saved_entry, use_checkpoint
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import UsageError
from torchkeep.names import as_names, listed
from torchkeep.state.engine_weights import engines_of
from torchkeep.state.plan import RestorePlan
from torchkeep.state.report import LoadReport
from torchkeep.state.restore import plain_values
from torchkeep.state.wrappers import unwrap
from torchkeep.storage.locate import PathLike
from torchkeep.tensors import shards
from torchkeep.weights import finding, selecting
from torchkeep.weights.fitting import Fitting
from torchkeep.weights.matching import Rename


def read(path: PathLike | CheckpointInfo, *, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Return a checkpoint's contents as CPU tensors and plain values, nested as the writer nested them.

    `path` is a file, folder or URL in any supported format, or a run, for its newest checkpoint. None of the file's
    code is run: an object of a class that torchkeep does not know comes back as a `Record`.

    Example:
        >>> torch.save({"bias": torch.zeros(2), "epoch": 3}, "old.pt")
        >>> tk.read("old.pt")
        {'bias': tensor([0., 0.]), 'epoch': 3}
    """
    return use_checkpoint(path, storage_options, lambda opened: plain_values(opened.tree_as_stored, opened.label))


def read_entries(checkpoint: StoredCheckpoint, names: Iterable[str], rank: int | None = None) -> dict[str, Any]:
    """Return the named entries as plain values, as `rank` saved them. Those that the checkpoint lacks are left out."""
    trees = {name: saved_entry(checkpoint, name, rank) for name in names if name in checkpoint.manifest.entries}
    return plain_values(trees, str(checkpoint.path))


def load_weights(
    model: nn.Module,
    source: PathLike | CheckpointInfo | Mapping[str, Any],
    *,
    part: str | None = None,
    rename: Rename | None = None,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> LoadReport:
    """Load weights from any checkpoint, without running its code. Everything is checked before the model changes.

    If the model is sharded, all its ranks call this together, and each reads its own part.

    Args:
        source: A path or URL in any format that `read` takes, a `CheckpointInfo`, a run's directory, or a mapping.
        part: The entry to take, such as "ema", or a dotted path. By default, the one that fits the model.
        rename: The model's prefix for each of the source's, on whole segments; or a function of a name. `None` drops.
        only: Prefixes or globs over the model's names. What they leave out is neither loaded nor checked.
        skip: The same, for names to leave out.
        strict: Whether anything missing, unexpected or of another shape is an error. No match at all always is.

    Example:
        >>> torch.save({"model": nn.Linear(4, 2).state_dict(), "epoch": 3}, "old.pt")
        >>> model = nn.ModuleDict({"head": nn.Linear(4, 2)})
        >>> tk.load_weights(model, "old.pt", rename={"": "head"}).loaded
        ['head.weight', 'head.bias']
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"load_weights takes a module and then its source, and got a {type(model).__name__} first.")
    finding.check_part(part)
    if source is None:
        raise UsageError(
            "load_weights got None for a source. If that came from find(), the run has no such checkpoint."
        )
    if only is not None:
        only = as_names("only=", only)
    engines_of(model)  # an engine that is not supported is refused before anything is read
    fitting = Fitting(unwrap(model), rename, only, as_names("skip=", skip))

    communicator = Communicator(shards.ranks_holding(fitting.live.values()))

    def load_opened(opened: OpenedCheckpoint) -> LoadReport:
        with communicator.together("loading weights"):
            tree = opened.tree
        return _load_tree(tree, opened.label, fitting, part, strict, communicator)

    if isinstance(source, Mapping):
        return _load_tree(source, "the mapping", fitting, part, strict, communicator)
    return use_checkpoint(source, storage_options, load_opened, communicator)


def _load_tree(
    tree: Any, label: str, fitting: Fitting, part: str | None, strict: bool, communicator: Communicator
) -> LoadReport:
    with communicator.together("loading weights"):
        choice = selecting.choose_for_model(tree, label, part, fitting)
        match = fitting.match(choice.weights)
        if match.adjustments:
            label += f" ({', '.join(match.adjustments)})"
        report = LoadReport(label, notes=match.notes)
        plan = RestorePlan(report, {})
        fitting.add_to_plan(plan, match)
        fitting.refuse_misfit(report, match, strict)
        plan.transfer.verify()
    with communicator.together("loading weights"):
        plan.apply()

    report.notes += plan.casts()
    if choice.other_paths:
        report.notes.append(f"the file also has {listed(choice.other_paths)}, which part= can choose")
    return report
