"""Writing one checkpoint: live objects → tree → snapshot │ hash → write → commit."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchkeep.catalog import commit
from torchkeep.catalog.history import History
from torchkeep.errors import UsageError
from torchkeep.manifest import filenames
from torchkeep.manifest.hashing import digest
from torchkeep.manifest.index import Chunk, Header, Index, TensorRecord
from torchkeep.manifest.manifest import Entry, Manifest
from torchkeep.state import live
from torchkeep.state.capture import Captured, capture
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.parallel import run_all
from torchkeep.storage.store import Store, join
from torchkeep.tensors import dtypes, raw
from torchkeep.tensors.layout import FileLayout, Spec, lay_out
from torchkeep.tensors.writing import DataFile

_THREADS = 6

Layouts = dict[str, tuple[list[Spec], list[FileLayout]]]
"""Kept from one save to the next, so that an entry is laid out again only if its tensors have changed shape."""


class Contents:
    """What a checkpoint will hold. Until its `files` have been given a snapshot, it refers to the live tensors."""

    def __init__(self, captured: Mapping[str, Captured], layouts: Layouts) -> None:
        self._stems = filenames.stems(captured)
        self._values = {name: entry.value for name, entry in captured.items()}
        self._files: dict[str, list[DataFile]] = {}
        for name, entry in captured.items():
            stem = self._stems[name]
            if stem not in layouts or layouts[stem][0] != entry.specs:
                layouts[stem] = entry.specs, lay_out(stem, entry.specs)
            self._files[name] = [DataFile(layout, entry.tensors) for layout in layouts[stem][1]]
        self.files = [file for files in self._files.values() for file in files]

    def write(self, store: Store, folder: str, manifest: Manifest) -> Manifest:
        """Make all but the manifest durable, and return the manifest that vouches for it."""
        raw.synchronize(tensor.device for file in self.files for tensor in file.tensors.values())
        largest_first = sorted(self.files, key=lambda file: -file.layout.size)
        run_all([job for file in largest_first for job in file.jobs(store, join(folder, file.layout.name))], _THREADS)
        entries: dict[str, Any] = dict.fromkeys(self._files)
        run_all([partial(self._write_index, store, folder, name, entries) for name in entries], _THREADS)
        return replace(manifest, entries=entries, finite=all(file.finite for file in self.files))

    def _write_index(self, store: Store, folder: str, entry: str, entries: dict[str, Entry]) -> None:
        files = self._files[entry]
        headers = [Header(file.layout.name, len(file.layout.header), digest(file.layout.header)) for file in files]
        tensors = {
            name: TensorRecord(
                dtypes.NAMES[dtype], shape, [Chunk(number, start, (0,) * len(shape), shape, file.hashes[name])]
            )
            for number, file in enumerate(files)
            for (name, dtype, shape, _), start, _ in file.layout.slots
        }
        name = self._stems[entry] + filenames.INDEX
        data = Index(self._values[entry], headers, tensors).to_bytes(name)
        with store.create(join(folder, name)) as writer:
            writer.write(memoryview(data))
        sizes = {name: len(data), **{file.layout.name: file.layout.size for file in files}}
        entries[entry] = Entry(name, digest(data), sizes)


def save(path: PathLike, state: Mapping[str, Any] | torch.nn.Module) -> None:
    """Write one checkpoint, as a new directory at `path`, and return once it is durable.

    `state` is what a `Checkpointer` takes, where plain values are welcome too; or one module, or its `state_dict()`.
    """
    store = store_at(path)
    bare = isinstance(state, torch.nn.Module) or _is_state_dict(state)
    contents = Contents(capture({"model": state} if bare else live.entries_of(state)), {})
    if store.is_file() or not all(
        name in store.sizes() and commit.is_leftover(store, "", name) for name in store.names()
    ):
        raise UsageError(
            f"{store.location()} already exists, and a checkpoint never changes. Choose a new path or delete that one; "
            "to keep only the latest of a series, use a Checkpointer with keep=[Last(1)]."
        )
    store.make_folder()
    commit.clear_leftovers(store, "")
    try:
        commit.commit(store, "", contents.write(store, "", History(store).next_manifest(step=0, bare=bare)))
    except BaseException:
        commit.clear_leftovers(store, "")
        raise


def _is_state_dict(state: object) -> bool:
    if hasattr(state, "_metadata") and isinstance(state, dict):
        return bool(state)
    return (
        isinstance(state, Mapping)
        and all(isinstance(value, torch.Tensor) for value in state.values())
        and any("." in str(name) for name in state)
    )
