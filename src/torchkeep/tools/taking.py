"""Takes one model's weights out of an opened checkpoint, in the form that the writers want."""

from dataclasses import replace

from torchkeep.checkpoint.opening import OpenedCheckpoint
from torchkeep.errors import warn
from torchkeep.names import listed
from torchkeep.tools import computed, leaves
from torchkeep.weights import accounting, finding
from torchkeep.weights.matching import Rename, last_segment
from torchkeep.weights.selecting import Patterns, Selection, other_models, select


def take_weights(
    checkpoint: OpenedCheckpoint,
    part: str | None = None,
    rename: Rename | None = None,
    only: Patterns = None,
    skip: Patterns = None,
) -> Selection:
    """Select the weights, with each dense tensor lazy and everything else in memory. Tied tensors stay tied."""
    selection = select(checkpoint.tree, checkpoint.label, part, rename, only, skip)
    _warn_of_other_ranks(checkpoint, selection.path)
    by_identity = {id(value): computed.as_writable(value, checkpoint.label) for value in selection.values.values()}
    values = {name: by_identity[id(value)] for name, value in selection.values.items()}
    accounting.refuse_stand_ins(values, checkpoint.label)  # a tensor on the meta device may show only now
    return replace(selection, values=values)


def warn_of_other_models(checkpoint: OpenedCheckpoint, taken: Selection) -> None:
    """For a model that the user did not choose, name those that could have been meant."""
    others = other_models(checkpoint.tree, taken.path)
    if others:
        warn(
            f"Only the weights under {taken.path} are written, and {checkpoint.label} also has some under "
            f"{listed(others)}. Say which you mean with --part {taken.path} or --part {others[0]} (part= in Python)."
        )


def _warn_of_other_ranks(checkpoint: OpenedCheckpoint, path: str) -> None:
    """Only the first rank's values are taken. That loses weights if the ranks had different ones."""
    if checkpoint.stored is None or checkpoint.stored.manifest.world_size == 1:
        return
    first, *others = [_tensors_at(tree, path) for tree in checkpoint.trees_by_rank]
    differing = {name: None for tensors in others for name, value in tensors.items() if first.get(name) is not value}
    # Under DDP, BatchNorm's statistics differ until the next forward pass gives every rank those of the first.
    lost = [name for name in differing if last_segment(name) not in accounting.BATCH_STATISTICS]
    if lost:
        warn(
            f"The ranks that saved {checkpoint.label} had different values for {listed(lost)}. Only the first rank's "
            "are taken. To get them all, give each rank's part a name of its own in the state."
        )


def _tensors_at(tree: object, path: str) -> dict[str, object]:
    node, rest = finding.lookup(tree, path)
    found = {} if rest else leaves.flatten(node)
    return {name: leaf.value for name, leaf in found.items() if leaves.has_shape(leaf.value) and not leaf.is_metadata}
