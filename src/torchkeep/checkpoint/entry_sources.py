"""Which of the files of another tool's save each live entry comes from, and from where in that file.

The first file is the *main* one, and the others are its siblings. An entry goes to a sibling only if that is named for
it, as "text_encoder_step_8.pth" is for "text_encoder", or has something for it that the main file has not.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torchkeep.checkpoint import recognising, shadow_weights
from torchkeep.checkpoint.opening import OpenedCheckpoint, open_checkpoint, saved_entry
from torchkeep.checkpoint.restoring import RNG, Request
from torchkeep.checkpoint.shadow_weights import ShadowWeights
from torchkeep.errors import DamagedError, MismatchError, UnsupportedError
from torchkeep.foreign import series_names
from torchkeep.names import listed
from torchkeep.state import live
from torchkeep.state.handlers.scheduler import scheduled_by
from torchkeep.state.selections import module_of
from torchkeep.state.wrappers import innermost, optimized_parameters
from torchkeep.storage.store import Store
from torchkeep.weights import accounting, finding, selecting
from torchkeep.weights.finding import Weights
from torchkeep.weights.fitting import Fitting

_ONLY_A_ROLE = re.compile(r"opt(im(izer)?)?|(lr_?)?sched(uler)?|(grad_|loss_)?scaler")
"""Each model's file may have a part of such a name. Any other, such as "optim_g", tells whose it is in any file."""


class SourceFile:
    """A file, or a folder that is one checkpoint. It is opened when it is first looked into."""

    def __init__(self, store: Store, subject: Sequence[str] = ()) -> None:
        self.store = store
        self.label = str(store.location())
        self.subject = tuple(subject)
        """What its name says that it is of. See `series_names`."""
        self.is_averaged = finding.is_averaged_name("_".join(subject))

    @cached_property
    def opened(self) -> OpenedCheckpoint:
        return open_checkpoint(self.store)

    @property
    def tree(self) -> Any:
        return self.opened.tree

    @cached_property
    def candidates(self) -> list[Weights]:
        return finding.candidates(self.tree)

    @cached_property
    def is_readable(self) -> bool:
        try:
            return self.opened is not None
        except (DamagedError, UnsupportedError):
            return False


class Source(NamedTuple):
    """Where one entry comes from."""

    file: SourceFile
    path: str
    """The dotted path in the file. It is empty for the whole file."""
    saved: Any
    """The `Weights` for a module or shadow weights, and otherwise the saved tree of the entry's state."""


class _Claim(NamedTuple):
    """How likely a file is to be a module's. The fields are compared in this order."""

    is_called_exactly_so: bool
    fills_most_of_it: bool
    is_main_with_a_part_called_so: bool
    is_named_for_it: bool
    is_main: bool
    shapes_in_common: int


class LiveEntries:
    """The state that is to be restored, with what it takes to match it to any number of files."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.all = {name: value for name, value in request.entries.items() if name != RNG}
        self.wanted = {name: value for name, value in self.all.items() if name not in request.without}
        self.modules = {name: module_of(value) for name, value in self.all.items() if live.kind_of(value) == "module"}
        self.fittings = {name: Fitting(module) for name, module in self.modules.items() if name in self.wanted}
        self.averages: dict[str, ShadowWeights] = {}
        models = [module for name, module in self.modules.items() if not finding.is_averaged_name(name)]
        for name, value in self.wanted.items():
            if finding.is_averaged_name(name) and name not in self.modules:
                average = shadow_weights.recognise(value, models)
                if average is not None:
                    self.averages[name] = average
                    self.fittings[name] = Fitting(average.model)

    def trained_by(self, optimizer: Any) -> list[str]:
        """Return the modules that have parameters in an optimizer."""
        parameters = set(map(id, optimized_parameters(optimizer)))
        return [
            name for name, module in self.modules.items() if not parameters.isdisjoint(map(id, module.parameters()))
        ]

    def stands_still(self, name: str) -> bool:
        """Tell whether an entry is a module that training leaves alone, such as a teacher, whose step says nothing."""
        optimizers = [value for value in self.all.values() if live.kind_of(value) == "optimizer"]
        if name not in self.modules or finding.is_averaged_name(name) or not optimizers:
            return False
        return not any(name in self.trained_by(optimizer) for optimizer in optimizers)


def find(files: Sequence[SourceFile], names: Collection[str], entries: LiveEntries) -> dict[str, Source]:
    """Return the sources of those of these entries that the files of one save have."""
    names = [name for name in names if name in entries.wanted]
    with_weights = [name for name in names if _takes_weights(name, files, entries)]
    homes = _homes_of_modules(files, with_weights, entries)
    sources: dict[str, Source] = {}
    for file, own_names in _by_file(homes).items():
        sources |= _weights_in(file, own_names, entries)

    homes = {name: source.file for name, source in sources.items()}
    others = [name for name in names if name not in with_weights]
    # A scheduler follows its optimizer, so the optimizers come first.
    for name in sorted(others, key=lambda name: live.kind_of(entries.all[name]) != "optimizer"):
        homes[name] = _home_of_other(name, files, homes, entries)
    for file, own_names in _by_file({name: homes[name] for name in others}).items():
        given = [name for name in own_names if _is_called_exactly(file, name)]
        sources |= _states_in(file, own_names, given, entries)
    return sources


def find_in_given_file(file: SourceFile, names: Collection[str], entries: LiveEntries) -> dict[str, Source]:
    """Return the sources of entries for which the user has named this file. Two modules may take the same weights."""
    sources, others = {}, []
    stored, request = file.opened.stored, entries.request
    for name in filter(entries.request.entries.__contains__, names):
        if name in request.without:
            continue
        part = request.parts.get(name, name)
        if stored is not None and part in stored.manifest.entries:
            sources[name] = Source(file, part, saved_entry(stored, part, request.rank))
        elif _takes_weights(name, [file], entries):
            sources |= _weights_in(file, [name], entries)
        elif name != RNG:
            others.append(name)
    return sources | _states_in(file, others, others, entries)


def _by_file(homes: Mapping[str, SourceFile]) -> dict[SourceFile, list[str]]:
    names = defaultdict(list)
    for name, file in homes.items():
        names[file].append(name)
    return names


def _takes_weights(name: str, files: Sequence[SourceFile], entries: LiveEntries) -> bool:
    """Shadow weights take a model's, unless a file has them in their own form."""
    if name not in entries.averages:
        return name in entries.fittings
    key = entries.averages[name].key
    for file in filter(lambda file: file.is_readable, files):
        path = entries.request.parts.get(name) or recognising.path_called(file.tree, name) or ""
        node = finding.lookup(file.tree, path).node
        if key in finding.members(node) or (key is None and isinstance(node, list)):
            return False
    return True


def _homes_of_modules(files: Sequence[SourceFile], names: list[str], entries: LiveEntries) -> dict[str, SourceFile]:
    main = files[0]
    homes = {}
    for name in names:
        claims = {file: claim for file in files if (claim := _claim(name, file, file is main, entries))}
        if not claims:
            continue
        homes[name] = max(claims, key=claims.__getitem__)
        rivals = [file.label for file, claim in claims.items() if claim == claims[homes[name]]]
        if len(rivals) > 1:
            raise MismatchError(
                f"{listed(rivals)} fit {name} equally well. Give each entry its file, as in "
                f"initial={ {name: rivals[0]} }."
            )
    # The main file is asked for the rest, so that a model that it does not fit is an error that says why.
    if main in homes.values() or not homes:
        return {name: homes.get(name, main) for name in names}
    return homes


def _claim(name: str, file: SourceFile, is_main: bool, entries: LiveEntries) -> _Claim | None:
    """Return `None` if the file has nothing for the module, or is another module's."""
    owner = _named_for(file, entries.fittings.keys() | entries.modules.keys())
    is_named = owner == name or (file.is_averaged and finding.is_averaged_name(name))
    if not is_named and not is_main and not file.is_readable:
        return None
    options = file.candidates
    if not is_named:
        is_anothers = owner is not None or (file.is_averaged and not is_main)
        if is_anothers and len(finding.outermost(options)) == 1:
            return None
        if finding.is_averaged_name(name):
            options = [weights for weights in options if weights.is_averaged]
    if not options:
        return None

    fitting, part = entries.fittings[name], entries.request.parts.get(name, name)
    overlap = max(map(fitting.overlap, options))
    is_called_exactly, fills_most = _is_called_exactly(file, name), 2 * overlap.shapes > len(fitting.live)
    if not (is_called_exactly or fills_most or (overlap.names and (is_named or is_main))):
        return None
    has_part = any(finding.is_called(weights.path, part) for weights in options)
    return _Claim(is_called_exactly, fills_most, is_main and has_part, is_named, is_main, overlap.shapes)


def _named_for(file: SourceFile, names: Collection[str]) -> str | None:
    """Return the entry whose words are all in the file's name. Of "encoder" and "text_encoder", that is the longer."""
    words = {name: set(series_names.subject_of(name)) for name in sorted(names)}
    named = [name for name in words if _is_called_exactly(file, name) or set() < words[name] <= set(file.subject)]
    return max(named, key=lambda name: len(words[name]), default=None)


def _is_called_exactly(file: SourceFile, name: str) -> bool:
    spellings = "".join(series_names.subject_of(name)), re.sub(r"[\W_]", "", name.lower())
    return bool(file.subject) and "".join(file.subject) in spellings


def _weights_in(file: SourceFile, names: list[str], entries: LiveEntries) -> dict[str, Source]:
    chosen = {}
    for name in filter(finding.is_averaged_name, names):
        # An average may be stored as a list of tensors or inside a wrapper, which only asking for it by name finds.
        part = entries.request.parts.get(name) or recognising.path_called(file.tree, name)
        if part and accounting.holds_tensors(finding.lookup(file.tree, part).node):
            chosen[name] = selecting.choose_for_model(file.tree, file.label, part, entries.fittings[name]).weights
    # Where weights fit a teacher and a student alike, the error proposes the first, which should be the student.
    others = {name: entries.fittings[name] for name in sorted(names, key=entries.stands_still) if name not in chosen}
    chosen |= selecting.choose_for_modules(file.tree, file.label, entries.request.parts, others)
    for name, weights in chosen.items():
        fitting = entries.fittings[name]
        if not fitting.overlap(weights).names:
            raise MismatchError(f"Nothing in {file.label} fits {name}. {_advice(name, fitting, weights)}")
    return {name: Source(file, chosen[name].path, chosen[name]) for name in names if name in chosen}


def _advice(name: str, fitting: Fitting, weights: Weights) -> str:
    """Say what to try when none of a module's names is in the file."""
    rename = fitting.suggest_rename(fitting.match(weights))
    if list(rename.values()) == [""]:  # only a prefix is in the way, and `parts` can reach past that
        [prefix] = rename
        path = f"{weights.path}.{prefix}".lstrip(".")
        return f"Going by names and shapes, try parts={ {name: path} }."
    if rename:
        return f"Going by names and shapes, load_weights(..., rename={rename!r}) would load it."
    return f"The file has {listed(weights.values, 3)}. Check that it is the right one, or name its entry with parts=."


def _home_of_other(
    name: str, files: Sequence[SourceFile], homes: Mapping[str, SourceFile], entries: LiveEntries
) -> SourceFile:
    """Look for an optimizer beside its model first, and for a scheduler beside its optimizer."""
    value, main = entries.all[name], files[0]
    for file in files[1:]:
        if _is_called_exactly(file, name):
            return file
    if live.kind_of(value) == "optimizer":
        leaders = entries.trained_by(value)
    else:
        optimizers = [other for other, entry in entries.all.items() if live.kind_of(entry) == "optimizer"]
        leaders = [other for other in optimizers if innermost(entries.all[other]) is scheduled_by(value)]
    beside = sorted((homes[leader] for leader in leaders if leader in homes), key=files.index)
    if not _ONLY_A_ROLE.fullmatch(name) and name not in entries.request.parts:
        for file in [*beside, *files]:
            if file.is_readable and recognising.path_called(file.tree, name):
                return file
    # The optimizer in a file with another model's weights is that model's.
    spare = [file for file in files[1:] if file.is_readable and not file.candidates]
    for file in [*beside, main, *spare]:
        if recognising.has_state_for(file.tree, name, value, entries.request.parts):
            return file
    return main


def _states_in(file: SourceFile, names: list[str], given: list[str], entries: LiveEntries) -> dict[str, Source]:
    """The file is known to be meant for the `given` entries, so it may be the bare state of one of them."""
    # The entries that are left alone take part, so that their state goes to no other entry.
    taking_part = {name: value for name, value in entries.all.items() if name in names or name not in entries.wanted}
    paths = recognising.paths_of_entries(file.tree, file.label, taking_part, entries.request.parts, names)
    for name in names:
        is_its_own = name in given or (name in entries.averages and file.is_averaged)
        if name not in paths and is_its_own and recognising.is_bare_state_of(file.tree, entries.all[name]):
            paths[name] = ""
    return {
        name: Source(file, path, recognising.as_state(finding.lookup(file.tree, path).node))
        for name, path in paths.items()
    }
