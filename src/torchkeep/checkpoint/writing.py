"""Writing one checkpoint: the data files of every rank, then the indexes, and last the manifest that commits them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchkeep.catalog import commit
from torchkeep.catalog.lineage import Lineage
from torchkeep.distributed.communicator import Communicator, Variants, ranks_of
from torchkeep.distributed.merging import Written, merge_entry
from torchkeep.distributed.sharing import Sharing
from torchkeep.errors import DamagedError, StorageError, UsageError
from torchkeep.manifest import filenames
from torchkeep.manifest.hashing import digest
from torchkeep.manifest.index import Header
from torchkeep.manifest.manifest import Entry, Manifest, check_sizes
from torchkeep.state import live
from torchkeep.state.capture import capture
from torchkeep.state.selections import module_of
from torchkeep.state.wrappers import held_elsewhere
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store, join
from torchkeep.storage.threads import run_all
from torchkeep.tensors import devices, dtypes, shards
from torchkeep.tensors.data_file import DataFile, FileLayout, Spec, lay_out
from torchkeep.tensors.late_copy import LateCopy, settle_those_of_this_thread
from torchkeep.torch_private import versions_of
from torchkeep.tree import Captured

_THREADS = 6

Layouts = dict[str, tuple[list[Spec], list[FileLayout]]]
"""Kept from one save to the next, so that an entry is laid out again only if its tensors have changed shape."""


def save(
    path: PathLike, state: Mapping[str, Any] | torch.nn.Module, *, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Write one checkpoint, as a new directory at `path`, and return once it is durable.

    `state` is what a `Checkpointer` takes, where plain values are welcome too; or one module, or its `state_dict()`.
    If any of it is sharded, all ranks call this together.

    Example:
        >>> tk.save("final", {"model": nn.Linear(4, 2), "labels": ["cat", "dog"]})
        >>> tk.read("final")["labels"]
        ['cat', 'dog']
    """
    store = store_at(path, storage_options)
    bare = isinstance(state, torch.nn.Module) or _is_state_dict(state)
    entries: dict[str, Any]
    if bare:
        entries, per_rank = {"model": state}, set[str]()
    else:
        entries, per_rank = live.entries_of(state), live.per_rank_names(state)
    settle_those_of_this_thread()
    communicator = _communicator_for(entries)
    with communicator.together("saving"):
        captured = capture(entries, per_rank=per_rank)
        wait_for_devices(captured)
    contents = RankContents(Sharing(communicator).share_of(captured), {}, communicator)
    communicator.ask_rank_0("saving", lambda: commit.make_room(store))
    try:
        manifest = contents.write(store, "", Lineage().next_manifest(step=0, bare=bare))
        communicator.ask_rank_0("committing", lambda: commit.commit(store, "", manifest))
    except BaseException:
        if communicator.is_rank_0:
            commit.clear_leftovers(store, "")
        raise


def wait_for_devices(captured: Mapping[str, Captured]) -> None:
    """Any stream may still be updating the state. This is for the training thread, before the first tensor is read."""
    devices.synchronize(device for entry in captured.values() for device in entry.devices)


def is_sharded(entries: Mapping[str, Any]) -> bool:
    """Tell whether this rank has only a part of the state."""
    names = live.ParameterNames(entries)
    for _, value in live.walk(entries, into_objects=True):
        kind = live.kind_of(value)
        if isinstance(value, torch.optim.Optimizer) and held_elsewhere(value):
            return True
        if kind == "module":
            state = names.weights_to_store(value).substitute(module_of(value).state_dict())
            if shards.ranks_holding(state.values()):
                return True
        if shards.is_sharded(value):
            return True
    return False


def _communicator_for(entries: Mapping[str, Any]) -> Communicator:
    """All ranks save a sharded state together. A rank that has the whole state saves it alone."""
    ranks = ranks_of()
    if len(ranks) > 1 and is_sharded(entries):
        return Communicator(ranks)
    return Communicator(())


def _is_state_dict(state: object) -> bool:
    """Tell a module's `state_dict()` from a mapping of entries: it has versions, or only tensors and a dotted name."""
    if isinstance(state, dict) and versions_of(state) is not None:
        return bool(state)
    return (
        isinstance(state, Mapping)
        and all(isinstance(value, torch.Tensor) for value in state.values())
        and any("." in str(name) for name in state)
    )


class RankContents:
    """This rank's part of a checkpoint. Until its `files` have been given a snapshot, it refers to the live tensors."""

    def __init__(self, captured: Mapping[str, Captured], layouts: Layouts, communicator: Communicator) -> None:
        for name, entry in captured.items():
            if entry.holders > communicator.size:
                raise UsageError(
                    f"{name} is spread over {entry.holders} ranks, so {communicator.size} cannot save it. Have all of "
                    "them save together."
                )
        self._communicator = communicator
        self._entries = {name: replace(entry, tensors={}) for name, entry in captured.items()}
        self._files_by_entry: dict[str, list[DataFile]] = {}
        for name, stem in filenames.stems(captured).items():
            if communicator.size > 1:
                stem = f"{stem}.rank{communicator.rank}"
            entry = captured[name]
            file_layouts = _layouts_for(stem, entry.specs, layouts)
            self._files_by_entry[name] = [DataFile(layout, entry.tensors) for layout in file_layouts]
        self.files = [file for files in self._files_by_entry.values() for file in files]
        self.late_copy: LateCopy | None = None
        """The part of the snapshot that is still to be copied."""

    def write(self, store: Store, folder: str, manifest: Manifest) -> Manifest:
        """Make everything but the manifest durable. All ranks call this, and rank 0 gets the manifest to commit."""
        communicator = self._communicator
        with communicator.together("writing a checkpoint"):
            self._write_data(store, folder)
        values = communicator.distinct({name: entry.value for name, entry in self._entries.items()})
        reports = communicator.gather(self._report())
        with communicator.together("writing the indexes"):
            if communicator.is_rank_0:
                entries = write_indexes(store, folder, values, reports)
                finite = all(report["finite"] for report in reports)
                requires = tuple(sorted(set(manifest.requires).union(*(report["requires"] for report in reports))))
                manifest = replace(
                    manifest, entries=entries, finite=finite, requires=requires, world_size=communicator.size
                )
                if communicator.size > 1:
                    _check_files_are_visible(store, folder, manifest)
        return manifest

    def _write_data(self, store: Store, folder: str) -> None:
        if self.late_copy is not None:
            self.late_copy.raise_if_wrong()
        live_devices = (tensor.device for file in self.files for tensor in file.tensors.values())
        threads = _THREADS if devices.allow_several_threads(live_devices) else 1
        largest_first = sorted(self.files, key=lambda file: -file.layout.size)
        if not self._communicator.is_rank_0:  # on a mounted bucket, rank 0's new folder may exist only on its machine
            store.make_folder(folder)
        run_all([job for file in largest_first for job in file.jobs(store, join(folder, file.layout.name))], threads)

    def _report(self) -> dict[str, Any]:
        """Return what rank 0 has to know of this rank's files in order to write the indexes."""
        written = self.files_written()
        return {
            "files": written,
            "per_rank": [name for name, entry in self._entries.items() if entry.per_rank],
            "requires": sorted({feature for entry in self._entries.values() for feature in entry.requires}),
            "finite": all(file.finite for file in self.files),
        }

    def files_written(self) -> dict[str, list[Written]]:
        """For each entry, what rank 0 needs to know of this rank's files, once they are hashed."""
        return {name: [self._describe(name, file) for file in files] for name, files in self._files_by_entry.items()}

    def _describe(self, entry: str, file: DataFile) -> Written:
        layout = file.layout
        places_in_whole, pieces = self._entries[entry].shards, self._entries[entry].pieces
        tensors = []
        for (name, dtype, extent, _), start, _ in layout.slots:
            shape, offset = places_in_whole.get(name) or (extent, (0,) * len(extent))
            whole_name = pieces.get(name, name)
            tensors.append((whole_name, dtypes.NAMES[dtype], shape, start, offset, extent, file.hashes[name]))
        return Written(Header(layout.name, len(layout.header), digest(layout.header)), layout.size, tensors)


def not_shared(store: Store) -> StorageError:
    """Return the error for ranks that see different storage under one path."""
    return StorageError(
        f"The ranks do not share {store.location()}: one cannot see what another has there. "
        "Give all of them the same directory, on storage that every machine reaches."
    )


def _layouts_for(stem: str, specs: list[Spec], layouts: Layouts) -> list[FileLayout]:
    """Return the layouts of an entry's files: those of the last save, if its tensors have the same specs."""
    if stem in layouts:
        last_specs, last_layouts = layouts[stem]
        if last_specs == specs:
            return last_layouts
    file_layouts = lay_out(stem, specs)
    layouts[stem] = specs, file_layouts
    return file_layouts


def _check_files_are_visible(store: Store, folder: str, manifest: Manifest) -> None:
    """Every rank has just written its files, so one that rank 0 cannot see is on other storage."""
    try:
        check_sizes(store, folder, manifest)
    except DamagedError:
        raise not_shared(store) from None


def write_indexes(
    store: Store, folder: str, values: dict[str, Variants], reports: list[dict[str, Any]]
) -> dict[str, Entry]:
    """Write one index for each entry, from all ranks' values and reports, and return the manifest's entries."""
    stems = filenames.stems(values)
    per_rank = {name for report in reports for name in report["per_rank"]}
    entries: dict[str, Entry] = {}

    def write_index(entry: str) -> None:
        files = {rank: report["files"].get(entry, []) for rank, report in enumerate(reports)}
        index = merge_entry(entry, values[entry], files, len(reports), entry in per_rank)
        name = stems[entry] + filenames.INDEX
        data = index.to_bytes(name)
        with store.create(join(folder, name)) as writer:
            writer.write(memoryview(data))
        sizes = {name: len(data)}
        for written in files.values():
            for (file_name, _, _), size, _ in written:  # a `Written` arrives from another rank as plain lists
                sizes[file_name] = size
        entries[entry] = Entry(name, digest(data), sizes)

    run_all([partial(write_index, entry) for entry in values], _THREADS)
    return {entry: entries[entry] for entry in values}  # in the state's order, whichever thread finished first
