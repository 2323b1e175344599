"""Opening any checkpoint, ours or another tool's, as a saved tree whose tensors are not read yet."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchkeep.catalog.identify import identify
from torchkeep.catalog.listing import CheckpointInfo, StoredCheckpoint, search_at, store_of
from torchkeep.errors import DamagedError, NotFoundError, TorchkeepError
from torchkeep.foreign import downloads, formats
from torchkeep.manifest import filenames
from torchkeep.manifest.index import read_index
from torchkeep.state.decode import decode
from torchkeep.storage.locate import PathLike
from torchkeep.storage.store import Store, join
from torchkeep.tensors.chunked import ChunkedTensor, ChunkFile


def nothing_at(store: Store) -> NotFoundError:
    fact = f": it has no {filenames.MANIFEST}, so it was never finished, or is no checkpoint" if store.names() else ""
    return NotFoundError(f"There is no checkpoint at {store.location()}{fact}. Check the path.")


def newest_at(store: Store) -> StoredCheckpoint:
    """The checkpoint at a path or, for a run's directory, its newest. There is no falling back past damage."""
    candidates, unreadable = search_at(store)
    for step, error in unreadable.items():
        if not candidates or step > candidates[0].manifest.step:
            raise error
    if not candidates:
        raise nothing_at(store)
    return candidates[0]


def saved_entry(found: StoredCheckpoint, name: str, rank: int | None = None) -> Any:
    """One entry as a saved tree. Its index is verified now, and its tensors as they are read."""
    store, folder, entry = found.store, found.folder, found.manifest.entries[name]
    path = store.location(join(folder, entry.index))
    try:
        index = read_index(store, folder, entry)
        files = [ChunkFile(store, folder, header, entry.files[header.file]) for header in index.headers]
        tensors = {key: ChunkedTensor(key, record, files, index.block) for key, record in index.tensors.items()}
        if sum(tensor.nbytes for tensor in tensors.values()) > sum(entry.files.values()):
            raise ValueError("its tensors are larger than its files")
        return decode(index.value, tensors, rank)
    except NotFoundError:
        raise DamagedError(f"{path} is damaged: it is missing.") from None
    except TorchkeepError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise DamagedError(f"{path} is damaged: it is not a valid index ({error!r:.100}).") from error


@dataclass(frozen=True)
class Opened:
    label: str
    """What to call it in a message."""
    tree: Any


def locate(source: PathLike | CheckpointInfo, options: Mapping[str, Any] | None) -> Store:
    """An http(s) or hf URL is downloaded first."""
    return store_of((isinstance(source, str) and downloads.localise(source)) or source, options)


def is_ours(store: Store) -> bool:
    return identify(store).is_ours


def open_source(source: PathLike | CheckpointInfo, options: Mapping[str, Any] | None) -> Opened:
    store = locate(source, options)
    if not is_ours(store):
        return Opened(str(store.location()), formats.parse(store).tree)
    found = newest_at(store)
    entries = {name: saved_entry(found, name) for name in found.manifest.entries}
    return Opened(str(found.path), entries["model"] if found.manifest.bare else entries)
