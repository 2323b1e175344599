"""What is at a path: a run, a workspace, one checkpoint, something of another tool's, or nothing.

Names decide little, since other tools also write `manifest.json` and `*.index.json`. A folder is one of our
checkpoints only if a file in it begins as ours do. A damaged checkpoint is still ours, so that it is reported as
damaged and never read, unverified, as another tool's.
"""

from dataclasses import dataclass
from enum import Enum, auto

from torchkeep.errors import NotFoundError
from torchkeep.manifest import filenames
from torchkeep.manifest.manifest import begins_as_a_manifest
from torchkeep.storage.store import Store, read_bytes

WORKSPACE_CHECKPOINTS = "checkpoints"
"""The folder of a `Run`'s workspace that holds its run."""

_OPENING_BYTES = 512


class Kind(Enum):
    NOTHING = auto()
    """No such path, or an empty folder."""
    CHECKPOINT = auto()
    """One torchkeep checkpoint, whether sound or not."""
    RUN = auto()
    """A folder of torchkeep's step folders."""
    WORKSPACE = auto()
    """A `Run`'s directory, with a run in its `checkpoints` folder."""
    OTHER = auto()
    """Any file, and any other folder. It may be another tool's checkpoint."""


@dataclass(frozen=True)
class Identified:
    kind: Kind
    store: Store
    """Where to read it. For a workspace, that is the run inside it."""

    @property
    def is_run(self) -> bool:
        return self.kind in (Kind.RUN, Kind.WORKSPACE)

    @property
    def is_ours(self) -> bool:
        return self.is_run or self.kind is Kind.CHECKPOINT


def identify(store: Store) -> Identified:
    """Look at the store's root. This lists a folder or two, and reads at most the first bytes of some files."""
    if store.is_file():
        return Identified(Kind.OTHER, store)
    names = store.names()
    if not names:
        return Identified(Kind.NOTHING, store)
    if filenames.MANIFEST in names and begins_as_a_manifest(_opening(store, filenames.MANIFEST)):
        return Identified(Kind.CHECKPOINT, store)
    if has_step_folders(names):
        return Identified(Kind.RUN, store)
    inner = _run_in_workspace(store, names)
    if inner is not None:
        return Identified(Kind.WORKSPACE, inner)
    # Its manifest is damaged, was never written or has been pruned.
    if _has_an_entry_of_ours(store, names) or _is_unfinished(store, names):
        return Identified(Kind.CHECKPOINT, store)
    return Identified(Kind.OTHER, store)


def run_at(directory: Store) -> Store:
    """Where the run is, for a directory that is known to be meant for one. It need not hold any checkpoint yet."""
    names = directory.names()
    if has_step_folders(names):
        return directory
    return _run_in_workspace(directory, names) or directory


def _run_in_workspace(store: Store, names: list[str]) -> Store | None:
    if WORKSPACE_CHECKPOINTS not in names or store.is_file(WORKSPACE_CHECKPOINTS):
        return None
    inner = store.at(WORKSPACE_CHECKPOINTS)
    return inner if has_step_folders(inner.names()) else None


def has_step_folders(names: list[str]) -> bool:
    return any(filenames.step_of_folder(name) is not None for name in names)


def _has_an_entry_of_ours(store: Store, names: list[str]) -> bool:
    """An index of ours is enough. A data file is not, since people copy `model.safetensors` to folders of their own."""
    indexes = [name for name in sorted(names) if name.endswith(filenames.INDEX)]
    if any(_is_signed(store, name) for name in indexes):
        return True
    if filenames.MANIFEST not in names:
        return False
    if not store.is_file(filenames.MANIFEST):  # a live run has pruned it since it was listed
        return True
    # The manifest and every index may all be damaged.
    stems = {name.removesuffix(filenames.INDEX) for name in indexes}
    data_files = [name for name in sorted(names) if name.endswith(filenames.DATA) and name.partition(".")[0] in stems]
    return any(_is_signed(store, name) for name in data_files)


def _is_unfinished(store: Store, names: list[str]) -> bool:
    """Whether it is being written or deleted. A data file that is left must not be taken for another tool's."""
    if filenames.UNFINISHED not in names:
        return False
    others = (name for name in names if name != filenames.UNFINISHED)
    return all(_is_signed(store, name) or not store.is_file(name) for name in others)


def _is_signed(store: Store, name: str) -> bool:
    return _opening(store, name)[filenames.signature_offset(name) :].startswith(filenames.signature(name))


def _opening(store: Store, name: str) -> bytes:
    try:
        if not store.is_file(name):
            return b""
        reader = store.open(name)
    except NotFoundError:  # a live run has just pruned it
        return b""
    return bytes(read_bytes(reader, 0, min(reader.size, _OPENING_BYTES)))
