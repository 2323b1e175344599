"""Writing one checkpoint: the files of every rank, then each entry's index, and last the manifest that commits them."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from torchkeep.catalog import commit
from torchkeep.catalog.lineage import Lineage
from torchkeep.distributed.communicator import Communicator, Variants, ranks_of
from torchkeep.distributed.holdings import Held, Holdings, gather_holdings, held_part
from torchkeep.distributed.merging import Written, index_of_rank, merge_entry, shards_do_not_fit
from torchkeep.distributed.sharing import Sharing
from torchkeep.distributed.sole_writer import sole_writer
from torchkeep.errors import DamagedError, StorageError, UsageError
from torchkeep.manifest import filenames
from torchkeep.manifest.hashing import digest
from torchkeep.manifest.index import Header, Index, IndexFile
from torchkeep.manifest.manifest import RANK_INDEXES, Entry, Manifest, check_sizes
from torchkeep.state import live
from torchkeep.state.capture import capture
from torchkeep.state.selections import module_of
from torchkeep.state.wrappers import held_elsewhere
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store, join
from torchkeep.storage.threads import run_all
from torchkeep.tensors import devices, shards
from torchkeep.tensors.boxes import Box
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
    if communicator.size > 1:
        with communicator.together("saving"):
            live.refuse_mixed_masters(entries)
    contents = RankContents(Sharing(communicator).share_of(captured), {}, communicator)
    with sole_writer(str(store.location())) if communicator.size == 1 else nullcontext():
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


class _EntryReport(NamedTuple):
    """What rank 0 has to know of one rank's part of an entry. It may arrive as JSON, and so as plain lists."""

    sizes: dict[str, int]
    """Of each of the rank's files."""
    own_index: IndexFile | None
    """The rank's own index, if it has shards or the entry is per-rank."""
    per_rank: bool
    whole_tensors: list[Written]
    """What is left for the entry's index to describe. Every rank may need those, and so looks in one place."""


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
        # The files take over the tensors and their specs, which need not outlive the copy.
        self._entries = {name: replace(entry, tensors={}, specs=[]) for name, entry in captured.items()}
        self._files_by_entry: dict[str, list[DataFile]] = {}
        self._stems = filenames.stems(captured)
        if communicator.size > 1:
            self._stems = {name: filenames.stem_of_rank(stem, communicator.rank) for name, stem in self._stems.items()}
        for name, stem in self._stems.items():
            entry = captured[name]
            file_layouts = _layouts_for(stem, entry.specs, layouts)
            self._files_by_entry[name] = [DataFile(layout, entry.tensors) for layout in file_layouts]
        self.files = [file for files in self._files_by_entry.values() for file in files]
        self.late_copy: LateCopy | None = None
        """The part of the snapshot that is still to be copied."""

    def write(self, store: Store, folder: str, manifest: Manifest, *, is_shared: bool = True) -> Manifest:
        """Make everything but the manifest durable. All ranks call this, and rank 0 gets the manifest to commit.

        `is_shared` says that the store is meant to be the same one for all ranks.
        """
        communicator = self._communicator
        shards_written: list[Held] = []
        with communicator.together("writing a checkpoint"):
            self._write_data(store, folder)
            own_reports = {name: self._describe_entry(store, folder, name, shards_written) for name in self._entries}
        holdings = gather_holdings(communicator, shards_written)
        values = communicator.distinct(
            {name: None if own_reports[name].per_rank else entry.value for name, entry in self._entries.items()}
        )
        own_features = sorted({feature for entry in self._entries.values() for feature in entry.requires})
        reports = communicator.gather((own_reports, own_features, all(file.finite for file in self.files)))
        with communicator.together("writing the indexes"):
            if communicator.is_rank_0:
                entry_reports, features, finite = zip(*reports, strict=True)
                entries = _write_indexes(store, folder, values, holdings, entry_reports)
                requires = set(manifest.requires).union(*features) - {RANK_INDEXES}  # a copy may not need it
                if any(index for report in entry_reports for _, index, _, _ in report.values()):
                    requires.add(RANK_INDEXES)
                manifest = replace(
                    manifest,
                    entries=entries,
                    finite=all(finite),
                    requires=tuple(sorted(requires)),
                    world_size=communicator.size,
                )
                if communicator.size > 1 and is_shared:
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

    def _describe_entry(self, store: Store, folder: str, name: str, shards_written: list[Held]) -> _EntryReport:
        """Write this rank's own index of an entry, if it needs one, and add the entry's shards to `shards_written`."""
        entry, files = self._entries[name], self._files_by_entry[name]
        is_alone = self._communicator.size == 1
        per_rank = entry.per_rank and not is_alone
        for_own_index, for_entry_index, own_shards = [], [], []
        for file in files:
            header = Header(file.layout.name, len(file.layout.header), digest(file.layout.header))
            own, common = Written(header, []), Written(header, [])
            for spec, start, _ in file.layout.slots:
                held = held_part(name, entry, spec)
                tensor, box = held
                if not all(tensor.shape):  # a shard of an empty tensor is as good as the whole
                    box = Box.whole(tensor.shape)
                is_shard = box.shape != tensor.shape
                if is_shard:
                    own_shards.append(held)
                described = own if is_shard or per_rank else common
                described.tensors.append((tensor.name, tensor.dtype, tensor.shape, start, *box, file.hashes[spec.name]))
            for_own_index.append(own)
            if common.tensors:
                for_entry_index.append(common)
        if own_shards and (per_rank or is_alone):
            raise shards_do_not_fit(name, own_shards[0].tensor.name)
        shards_written += own_shards

        sizes = {file.layout.name: file.layout.size for file in files}
        index_file = None
        if per_rank or own_shards:
            index = index_of_rank(entry.value if per_rank else None, for_own_index)
            index_file = _write_index(store, folder, self._stems[name], index, sizes)
        return _EntryReport(sizes, index_file, per_rank, for_entry_index)


def not_shared(store: Store) -> StorageError:
    """Return the error for ranks that see different storage under one path."""
    return StorageError(
        f"The ranks do not share {store.location()}: one cannot see what another has there. "
        "Give all of them the same directory, on storage that every machine reaches. For a run on each machine's own "
        "disk, pass replicas=1 to its Checkpointer."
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


def _write_indexes(
    store: Store, folder: str, values: dict[str, Variants], shards: Holdings, reports: Sequence[dict[str, Any]]
) -> dict[str, Entry]:
    """Write one index for each entry, from all ranks' values and reports, and return the manifest's entries."""
    stems = filenames.stems(values)
    entries: dict[str, Entry] = {}

    def write_index(entry: str) -> None:
        by_rank = {rank: _EntryReport(*report[entry]) for rank, report in enumerate(reports) if entry in report}
        if any(report.per_rank for report in by_rank.values()):
            index = Index(None, [], {}, per_rank=True)
        else:
            whole_tensors = {rank: report.whole_tensors for rank, report in by_rank.items()}
            index = merge_entry(entry, values[entry], whole_tensors, shards, len(reports))
        rank_indexes = {rank: report.own_index for rank, report in by_rank.items() if report.own_index}
        if rank_indexes:
            index = replace(index, ranks=[rank_indexes.get(rank) for rank in range(len(reports))])
        sizes: dict[str, int] = {}
        name, hashed = _write_index(store, folder, stems[entry], index, sizes)
        for report in by_rank.values():
            sizes |= report.sizes
        entries[entry] = Entry(name, hashed, sizes)

    run_all([partial(write_index, entry) for entry in values], _THREADS)
    return {entry: entries[entry] for entry in values}  # in the state's order, whichever thread finished first


def _write_index(store: Store, folder: str, stem: str, index: Index, sizes: dict[str, int]) -> IndexFile:
    """Write an index durably, and add its file to `sizes`."""
    name = stem + filenames.INDEX
    data = index.to_bytes(name)
    with store.create(join(folder, name)) as writer:
        writer.write(memoryview(data))
    sizes[name] = len(data)
    return IndexFile(name, digest(data))
