"""Choosing among another tool's checkpoints, and falling back past those that are damaged or incomplete.

Rank 0 looks through the folders and lists the *starts*, each of which has one save from each path that was given. All
ranks then try them in that order.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from torchkeep.catalog.identify import identify
from torchkeep.checkpoint import restore_foreign, series
from torchkeep.checkpoint.entry_sources import LiveEntries, SourceFile
from torchkeep.checkpoint.restore_foreign import Corrections, Save
from torchkeep.checkpoint.restoring import Prepared, Request
from torchkeep.checkpoint.series import SeriesFile
from torchkeep.errors import DamagedError, MismatchError, NotFoundError, StorageError, UsageError, warn
from torchkeep.foreign import deepspeed_layouts, formats, series_names
from torchkeep.foreign.run_position import Count
from torchkeep.loader.resumable import ResumableLoader
from torchkeep.names import listed
from torchkeep.state import live
from torchkeep.storage.store import Store

_MOST_ALIKE = 20
"""Of the names that differ only in their numbers, this many of the highest are opened."""


class GivenPath(NamedTuple):
    store: Store
    names: list[str] | None = None
    """The entries that are to come from it. With `None`, that is all that it has."""


class _Address(NamedTuple):
    """How rank 0 names a save to the others, in values that JSON has."""

    paths: list[str]
    """Its files, the main one first, from the path that was given. An empty one is that path itself."""
    step: tuple[int, str] | None = None


class _Start(NamedTuple):
    addresses: list[_Address]
    passed_over: list[str]
    """Why each start that is further was not put before this one."""


def prepare(given: Sequence[GivenPath], request: Request, corrections: Corrections) -> Prepared:
    """Return the furthest start that is whole and sound. Damage that any rank meets moves all of them on."""
    communicator = request.communicator
    with communicator.together("matching a checkpoint"):
        entries = LiveEntries(request)
    order, starts, damage = communicator.ask_rank_0("finding a checkpoint", lambda: _look(given, entries))
    given = [given[index] for index in order]

    for addresses, passed_over in starts:
        saves = [_save_at(path, _Address(*address)) for path, address in zip(given, addresses, strict=True)]
        try:
            prepared = restore_foreign.prepare(saves, entries, corrections)
        except DamagedError as error:
            if not any(save.is_of_a_series for save in saves):
                raise
            damage.append(str(error))
            continue
        for fact in dict.fromkeys([*damage, *passed_over]):
            warn(f"{fact} Resuming from {prepared.path} instead, at step {prepared.step}.")
        return prepared
    raise DamagedError(
        "\n".join(dict.fromkeys(damage)) + "\nNo good checkpoint is left to start from. Bring one back from a copy."
    )


def _save_at(given: GivenPath, address: _Address) -> Save:
    own_name = series_names.last_name(str(given.store.location())) if given.store.is_file() else ""
    files = [
        SourceFile(series_names.at(given.store, path), series_names.subject_of(path or own_name))
        for path in address.paths
    ]
    step = Count(*address.step) if address.step else None
    return Save(files, given.names, is_of_a_series=bool(address.paths[0]), step=step)


# Only rank 0 runs what follows.


@dataclass
class _Series:
    """What is at one given path. A single checkpoint has no `levels`."""

    given: GivenPath
    files: list[SeriesFile]
    levels: list[list[SeriesFile]]
    """The files to go on from, furthest first, with those that are equally far together."""

    def address(self, main: SeriesFile | None) -> _Address:
        if main is None:
            return _Address(["", *(file.path for file in self.files)])
        step = main.position.step
        paths = [file.path for file in (main, *series.siblings_of(main, self.files))]
        return _Address(paths, (step.value, step.origin) if step else None)

    @property
    def mains(self) -> list[SeriesFile]:
        return [file for level in self.levels for file in level]


def _look(given: Sequence[GivenPath], entries: LiveEntries) -> tuple[list[int], list[_Start], list[str]]:
    """Return the order in which the paths tell the position, the starts to try, and the damage that has been seen."""
    order = sorted(range(len(given)), key=lambda index: _say_in_position(given[index], entries))
    everything = [_series_at(given[index]) for index in order]
    damage = [str(file.error) for each in everything if each.levels for file in each.files if _is_damaged(file)]
    leading = next((each for each in everything if each.levels), None)
    if leading is None:
        return order, [_Start([each.address(None) for each in everything], [])], damage
    if leading is not everything[0] and not all(map(entries.stands_still, leading.given.names or ())):
        _keep_to_the_save_of(everything[0].given.store, leading)
    return order, _starts(leading, everything, entries), damage


def _keep_to_the_save_of(file: Store, of: _Series) -> None:
    """Where one entry's file is named and another has a series, the two are to be of one step, if they can be."""
    [named] = series.survey(file.at(".."), [series_names.last_name(str(file.location()))])
    of_that_save = [main for main in of.mains if series.are_of_one_save(named, main)]
    if of_that_save:
        of.levels = [of_that_save]


def _starts(leading: _Series, everything: list[_Series], entries: LiveEntries) -> list[_Start]:
    """Return a start for each save of the `leading` series: the whole ones, furthest first, and then the others."""
    whole, partial = [], []
    passed_over: list[str] = []
    supplied = _Supplied(leading, entries)
    for level in leading.levels:
        reasons, is_whole = [], False
        for main in level:
            partners = [_partner(main, leading, each, entries) for each in everything]
            addresses = [each.address(partner) for each, (partner, _) in zip(everything, partners, strict=True)]
            lacking = supplied.lacking(main) + [name for _, names in partners for name in names]
            if lacking:
                reasons.append(_why_passed_over(leading.given.store, main, lacking))
                partial.append(_Start(addresses, []))
            else:
                is_whole = True
                whole.append(_Start(addresses, [*passed_over, *_not_compared(leading, addresses)]))
        if not is_whole:
            passed_over = [*passed_over, reasons[0]][:3]
    return whole + partial


def _say_in_position(given: GivenPath, entries: LiveEntries) -> int:
    """Return a sort key. The optimizer's file knows best how far the run is, and a teacher's knows nothing."""
    names = given.names or []
    if any(live.kind_of(entries.all.get(name)) == "optimizer" for name in names):
        return 0
    return 2 if all(map(entries.stands_still, names)) else 1


def _is_damaged(file: SeriesFile) -> bool:
    """Any other error is of interest only for a name of the series: the folder may hold data, too."""
    return isinstance(file.error, DamagedError) or (file.error is not None and not file.mark.is_blank)


def _series_at(given: GivenPath) -> _Series:
    store = given.store
    if store.is_file():
        return _Series(given, _files_beside(store) if given.names is None else [], [])
    single = _Series(given, [], [])
    paths = [] if identify(store).is_ours else series_names.checkpoints_in(store, _MOST_ALIKE)
    if not paths or _is_one_checkpoint(store, paths):
        return single
    files = series.survey(store, paths)
    levels = series.furthest_first(files)
    if levels:
        return _Series(given, files + series.survey_siblings(store, files), levels)
    for file in reversed(files):
        if file.error is not None and series_names.is_of_a_series(file.path):
            raise file.error
    return single  # opening it says what the folder holds, and what to do


def _is_one_checkpoint(store: Store, paths: list[str]) -> bool:
    if deepspeed_layouts.latest_is_sound_choice(store, list(filter(series_names.is_of_a_series, paths))):
        return True
    if any("/" in path or series_names.is_of_a_series(path) for path in paths):
        return False
    try:
        formats.parse(store)
    except (UsageError, NotFoundError):  # it holds several, such as checkpoint.pth and model_best.pth
        return False
    return True


def _files_beside(file: Store) -> list[SeriesFile]:
    """Return the siblings of a file that the user has named. Only those whose names have its mark are looked at."""
    name = series_names.last_name(str(file.location()))
    mark, subject, folder = series_names.mark_of(name), series_names.subject_of(name), file.at("..")
    if mark.is_blank:
        return []
    with suppress(StorageError):  # the right to read a file is not the right to list its folder
        paths = [*series_names.checkpoints_beside(folder), *series_names.in_sibling_folders(folder)]
        paths = [path for path in paths if series_names.mark_of(path) == mark]
        paths = [path for path in paths if series_names.subject_of(path) != subject]
        if paths:
            main, *others = series.survey(folder, [name, *paths])
            return [SeriesFile(f"../{sibling.path}") for sibling in series.siblings_of(main, others)]
    return []


def _partner(
    main: SeriesFile, leading: _Series, other: _Series, entries: LiveEntries
) -> tuple[SeriesFile | None, list[str]]:
    """Return the file of the `other` path to take with `main`, and the entries for which that is of another step."""
    if other is leading:
        return main, []
    if not other.levels:
        return None, []
    names = other.given.names or []
    if all(map(entries.stands_still, names)):
        return other.mains[0], []
    for file in other.mains:
        if series.are_of_one_save(main, file):
            return file, []
    return other.mains[0], names


class _Supplied:
    """Knows which entries each save of a series has state for. Saves with the same outline are asked only once."""

    def __init__(self, of: _Series, entries: LiveEntries) -> None:
        self._names: dict[SeriesFile, set[str]] = {}
        by_outline: dict[object, set[str]] = {}
        for main in of.mains:
            files = [main, *(file for file in series.siblings_of(main, of.files) if file.error is None)]
            outline = tuple((file.subject, tuple(file.roles), file.keys) for file in files)
            if outline not in by_outline:
                by_outline[outline] = _entries_in(_save_at(of.given, _Address([file.path for file in files])), entries)
            self._names[main] = by_outline[outline]
        self._known = [names for main, names in self._names.items() if main.counts]

    def lacking(self, main: SeriesFile) -> list[str]:
        """Return the entries that another save has beyond all of this one's."""
        own = self._names[main]
        return sorted(max((names - own for names in self._known if own < names), key=len, default=()))


def _entries_in(save: Save, entries: LiveEntries) -> set[str]:
    """A scaler or a loader is left out: losing either costs less than going back to an earlier step."""
    try:
        names = save.sources(entries)
    except (MismatchError, DamagedError):
        return set()
    values = {name: entries.wanted[name] for name in names}
    return {
        name
        for name, value in values.items()
        if not (isinstance(value, ResumableLoader) or hasattr(value, "get_scale"))
    }


def _why_passed_over(store: Store, file: SeriesFile, lacking: list[str]) -> str:
    path = str(store.location(file.path))
    return f"{path} is further, but has nothing for {listed(lacking)}. To take it all the same, name that file."


def _not_compared(of: _Series, addresses: list[_Address]) -> list[str]:
    """Point out a "latest" that does not say how far it is, and so may be further than the one that is taken."""
    taken = {path for address in addresses for path in address.paths}
    unplaced = [file for file in of.mains if not file.counts.keys() & {"step", "epoch"} and file.path not in taken]
    return [
        f"{of.given.store.location(file.path)} has no step to compare it by. If it is the newest, name that file."
        for file in unplaced
        if "last" in file.mark.words and not file.subject
    ]
