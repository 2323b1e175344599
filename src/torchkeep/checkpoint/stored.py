"""A torchkeep checkpoint, opened for reading."""

from typing import Any

from torchkeep.catalog.listing import Committed, search_at
from torchkeep.errors import DamagedError, NotFoundError, TorchkeepError
from torchkeep.manifest import filenames
from torchkeep.manifest.index import read_index
from torchkeep.state.decode import decode
from torchkeep.storage.store import Store, join
from torchkeep.tensors.chunked import ChunkedTensor, ChunkFile


def nothing_at(store: Store) -> NotFoundError:
    fact = f": it has no {filenames.MANIFEST}, so it was never finished, or is no checkpoint" if store.names() else ""
    return NotFoundError(f"There is no checkpoint at {store.location()}{fact}. Check the path.")


def newest_at(store: Store) -> Committed:
    """The checkpoint at a path or, for a run's directory, its newest. There is no falling back past damage."""
    candidates, unreadable = search_at(store)
    for step, error in unreadable.items():
        if not candidates or step > candidates[0].manifest.step:
            raise error
    if not candidates:
        raise nothing_at(store)
    return candidates[0]


def saved_entry(found: Committed, name: str, rank: int | None = None) -> Any:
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
