"""Writing one checkpoint: live objects → tree → snapshot │ hash → write → commit."""

import errno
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
from torchkeep.errors import DamagedError, StorageError
from torchkeep.manifest import filenames
from torchkeep.manifest.hashing import digest
from torchkeep.manifest.index import Header, Index
from torchkeep.manifest.manifest import Entry, Manifest, check_sizes
from torchkeep.state import live, zero
from torchkeep.state.capture import capture
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.parallel import run_all
from torchkeep.storage.store import Store, join
from torchkeep.tensors import dtypes, raw, shards
from torchkeep.tensors.data_file import DataFile
from torchkeep.tensors.layout import FileLayout, Spec, lay_out
from torchkeep.tree import Captured

_THREADS = 6

Layouts = dict[str, tuple[list[Spec], list[FileLayout]]]
"""Kept from one save to the next, so that an entry is laid out again only if its tensors have changed shape."""


class RankContents:
    """This rank's part of a checkpoint. Until its `files` have been given a snapshot, it refers to the live tensors."""

    def __init__(self, captured: Mapping[str, Captured], layouts: Layouts, team: Communicator) -> None:
        self._team = team
        self._entries = {name: replace(entry, tensors={}) for name, entry in captured.items()}
        self._files: dict[str, list[DataFile]] = {}
        for name, stem in filenames.stems(captured).items():
            entry, stem = captured[name], f"{stem}.rank{team.rank}" if team.size > 1 else stem
            if stem not in layouts or layouts[stem][0] != entry.specs:
                layouts[stem] = entry.specs, lay_out(stem, entry.specs)
            self._files[name] = [DataFile(layout, entry.tensors) for layout in layouts[stem][1]]
        self.files = [file for files in self._files.values() for file in files]

    def write(self, store: Store, folder: str, manifest: Manifest) -> Manifest:
        """Make all but the manifest durable, on every rank. The leader gets the manifest that vouches for it."""
        team = self._team
        with team.together("writing a checkpoint"):
            self._write_data(store, folder)
        values = team.distinct({name: entry.value for name, entry in self._entries.items()})
        reports = team.gather(
            {
                "files": {name: [self._describe(name, file) for file in files] for name, files in self._files.items()},
                "per_rank": [name for name, entry in self._entries.items() if entry.per_rank],
                "finite": all(file.finite for file in self.files),
            }
        )
        with team.together("writing the indexes"):
            if team.leads:
                entries = _write_indexes(store, folder, values, reports)
                finite = all(report["finite"] for report in reports)
                manifest = replace(manifest, entries=entries, finite=finite, world_size=team.size)
                try:
                    if team.size > 1:
                        check_sizes(store, folder, manifest)
                except DamagedError:
                    raise not_shared(store) from None
        return manifest

    def _write_data(self, store: Store, folder: str) -> None:
        raw.synchronize(tensor.device for file in self.files for tensor in file.tensors.values())
        largest_first = sorted(self.files, key=lambda file: -file.layout.size)
        try:
            run_all([job for f in largest_first for job in f.jobs(store, join(folder, f.layout.name))], _THREADS)
        except StorageError as error:
            if error.errno == errno.ENOENT and not self._team.leads:
                raise not_shared(store) from error
            raise

    def _describe(self, entry: str, file: DataFile) -> Written:
        layout, shards = file.layout, self._entries[entry].shards
        tensors = []
        for (name, dtype, extent, _), start, _ in layout.slots:
            shape, offset = shards.get(name) or (extent, (0,) * len(extent))
            tensors.append((name, dtypes.NAMES[dtype], shape, start, offset, extent, file.hashes[name]))
        return Written(Header(layout.name, len(layout.header), digest(layout.header)), layout.size, tensors)


def not_shared(store: Store) -> StorageError:
    return StorageError(
        f"The ranks do not share {store.location()}: one cannot see what another has there. "
        "Give all of them the same directory, on storage that every machine reaches."
    )


def _write_indexes(
    store: Store, folder: str, values: dict[str, Variants], reports: list[dict[str, Any]]
) -> dict[str, Entry]:
    entries: dict[str, Any] = dict.fromkeys(values)
    stems, per_rank = filenames.stems(values), {name for report in reports for name in report["per_rank"]}

    def write_index(entry: str) -> None:
        files = {rank: report["files"].get(entry, []) for rank, report in enumerate(reports)}
        index: Index = merge_entry(entry, values[entry], files, len(reports), entry in per_rank)
        name = stems[entry] + filenames.INDEX
        data = index.to_bytes(name)
        with store.create(join(folder, name)) as writer:
            writer.write(memoryview(data))
        sizes = {header[0]: size for written in files.values() for header, size, _ in written}
        entries[entry] = Entry(name, digest(data), {name: len(data), **sizes})

    run_all([partial(write_index, entry) for entry in entries], _THREADS)
    return entries


def save(
    path: PathLike, state: Mapping[str, Any] | torch.nn.Module, *, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Write one checkpoint, as a new directory at `path`, and return once it is durable.

    `state` is what a `Checkpointer` takes, where plain values are welcome too; or one module, or its `state_dict()`.
    If any of it is sharded, all ranks call this together.
    """
    store = store_at(path, storage_options)
    bare = isinstance(state, torch.nn.Module) or _is_state_dict(state)
    entries = {"model": state} if bare else live.entries_of(state)
    team = Communicator(ranks_of() if len(ranks_of()) > 1 and is_sharded(entries) else ())
    with team.together("saving"):
        captured = capture(entries, per_rank=() if bare else live.per_rank_names(state))
    contents = RankContents(Sharing(team).share_of(captured), {}, team)
    team.ask_leader("saving", lambda: commit.make_room(store))
    try:
        manifest = contents.write(store, "", Lineage().next_manifest(step=0, bare=bare))
        team.ask_leader("committing", lambda: commit.commit(store, "", manifest))
    except BaseException:
        if team.leads:
            commit.clear_leftovers(store, "")
        raise


def is_sharded(entries: Mapping[str, Any]) -> bool:
    """Whether this rank has only a part of the state."""
    for _, value in live.walk(entries, into_objects=True):
        kind = live.kind_of(value)
        if kind == "optimizer" and zero.held_elsewhere(value):
            return True
        if any(map(shards.is_sharded, live.module_of(value).state_dict().values() if kind == "module" else [value])):
            return True
    return False


def _is_state_dict(state: object) -> bool:
    if hasattr(state, "_metadata") and isinstance(state, dict):
        return bool(state)
    return (
        isinstance(state, Mapping)
        and all(isinstance(value, torch.Tensor) for value in state.values())
        and any("." in str(name) for name in state)
    )
