"""Choosing which of a file's weights to take: for one model, for the modules of a state, or with no model to go by."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torchkeep.errors import MismatchError, UsageError
from torchkeep.names import as_names, has_prefix, listed, matches
from torchkeep.weights import finding, matching
from torchkeep.weights.finding import AVERAGE_COUNTER, Weights
from torchkeep.weights.fitting import Fitting

Patterns = str | Iterable[str] | None


class Choice(NamedTuple):
    weights: Weights
    other_paths: list[str]
    """Where else the file has weights that could have been chosen."""


class _Preference(NamedTuple):
    """How well a candidate suits a model. The fields are compared in this order, and the greatest candidate wins."""

    is_no_second_copy: bool
    """An average beside weights with a usual name is a second copy, however well its names fit."""
    names_in_common: int
    is_usual: bool
    shapes_in_common: int
    is_not_averaged: bool
    compactness: int
    """Of two that have the model's names, the one with fewer other names is better."""


class _Turn(NamedTuple):
    """When a module gets to choose. Those that the user or the file names go first, and the rest take what is left."""

    is_not_in_parts: bool
    is_not_named_in_file: bool
    is_averaged: bool
    is_unusual: bool


def choose_for_model(tree: Any, label: str, part: str | None, fitting: Fitting) -> Choice:
    """Choose the weights that fit one model best, among those under `part` if that is given."""
    options = _options(tree, label, part)
    preferred = options
    if AVERAGE_COUNTER in fitting.live:  # an EMA comes last for a plain model, but it is what an AveragedModel wants
        preferred = [weights for weights in options if AVERAGE_COUNTER in weights.values] or options
    chosen = _best_fit(preferred, fitting, label)
    if not part:
        chosen = finding.as_lightning_loads(tree, chosen)
    other_paths = [
        weights.path
        for weights in options
        if not has_prefix(chosen.path, weights.path) and not has_prefix(weights.path, chosen.path)
    ]
    return Choice(chosen, other_paths)


def choose_for_modules(
    tree: Any, label: str, parts: Mapping[str, str], fittings: Mapping[str, Fitting]
) -> Iterator[tuple[str, Weights]]:
    """Yield the name of each module of a state with its weights. One for which nothing is left is passed over.

    A module takes the part that `parts` gives for it, or else the part with its name, or else what fits it best.
    """
    everything = finding.candidates(tree)
    named = {name: [weights for weights in everything if finding.is_called(weights.path, name)] for name in fittings}
    turns = {
        name: _Turn(name not in parts, not named[name], finding.is_averaged_name(name), not finding.is_usual_name(name))
        for name in fittings
    }
    taken: dict[str, str] = {}
    for name in sorted(fittings, key=turns.__getitem__):
        fitting = fittings[name]
        if name in parts:
            chosen = _best_fit(finding.candidates_under(tree, parts[name], label), fitting, label, name)
        elif named[name]:
            chosen = _best_fit(named[name], fitting, label, name)
        else:
            options = everything
            if taken or turns[name].is_averaged:
                options = _left_for(name, fitting, everything, list(taken.values()))
                if not options and len(fittings) > 1:
                    continue
            chosen = _best_fit(options or everything, fitting, label, name)
            peers = {other: fittings[other] for other in fittings if other not in taken and turns[other] == turns[name]}
            _refuse_equal_claims(name, chosen, peers, label)
        taken[name] = chosen.path
        yield name, chosen


def select(
    tree: Any, label: str, part: str | None, rename: matching.Rename | None, only: Patterns, skip: Patterns
) -> dict[str, Any]:
    """Return a file's weights under their new names, with no model to go by. `only` and `skip` go by the new names."""
    finding.check_part(part)
    values = _choose_without_model(tree, label, part).state_dict()
    targets, unused_prefixes = matching.targets(values, values, rename)
    if unused_prefixes:
        raise UsageError(f"Cannot rename {listed(unused_prefixes)}: no name starts so. {label} has {listed(values)}.")
    wanted, unwanted = as_names("only=", only), as_names("skip=", skip)
    for pattern in (*wanted, *unwanted):
        if not any(matches(name, [pattern]) for name in targets.values()):
            raise UsageError(f"{pattern!r} matches no name in {label}. It has {listed(targets.values())}.")
    selected: dict[str, Any] = {}
    for name, target in targets.items():
        if (only is None or matches(target, wanted)) and not matches(target, unwanted):
            if target in selected or not target:
                raise UsageError(f"{name} would be called {target!r}, which is empty or taken. Rename it otherwise.")
            selected[target] = values[name]
    if not selected:
        raise UsageError(f"That leaves none of the weights of {label}. It has {listed(values)}.")
    return selected


def _options(tree: Any, label: str, part: str | None) -> list[Weights]:
    if part:
        return finding.candidates_under(tree, part, label)
    return finding.candidates(tree)


def _choose_without_model(tree: Any, label: str, part: str | None) -> Weights:
    """Take all of `part`. Without that, go by the entries' names: a usual one comes first, and an average last."""
    options = _options(tree, label, part)
    if not options:
        raise MismatchError(f"{label} holds no weights. Look at what it does hold with `torchkeep inspect`.")
    if part:
        return options[-1]
    entries = finding.outermost(options)
    usual = [weights for weights in entries if weights.is_usual]
    not_averaged = [weights for weights in entries if not weights.is_averaged]
    best = usual or not_averaged or entries
    best = [weights for weights in best if weights.path == "model"] or best
    if len(best) > 1:
        raise MismatchError(
            f"{label} holds weights under {listed([weights.path for weights in best], 10)}. "
            f"Choose one with --part {best[0].path}, or part={best[0].path!r} in Python."
        )
    return finding.as_lightning_loads(tree, best[0])


def _best_fit(options: list[Weights], fitting: Fitting, label: str, entry: str | None = None) -> Weights:
    """Return the candidate with the greatest `_Preference`, and refuse to guess between equal ones.

    `entry` is the model's name in a state, if it is part of one.
    """
    if not options:
        raise MismatchError(f"{label} holds no weights. Look at what it does hold with torchkeep.read().")
    if len(options) == 1:
        return options[0]
    file_has_usual = any(weights.is_usual for weights in options)
    preferences = [_preference(weights, fitting, file_has_usual) for weights in options]
    greatest = max(preferences)
    best, *equals = [weights for weights, own in zip(options, preferences, strict=True) if own == greatest]
    rivals = [weights for weights in equals if not _have_same_tensors(weights, best)]
    if rivals and greatest.names_in_common:
        paths = [weights.path for weights in (best, *rivals)]
        argument = f"part={best.path!r}"
        if entry is not None:
            argument = f"parts={ {entry: best.path} }"
        raise MismatchError(
            f"{label} holds weights that fit equally well under {listed(paths, 10)}. Choose one with {argument}."
        )
    return best


def _preference(weights: Weights, fitting: Fitting, file_has_usual: bool) -> _Preference:
    overlap = fitting.overlap(weights)
    compactness = 0
    if overlap.names:
        compactness = -len(weights.values)
    return _Preference(
        is_no_second_copy=not (file_has_usual and weights.is_averaged),
        names_in_common=overlap.names,
        is_usual=weights.is_usual,
        shapes_in_common=overlap.shapes,
        is_not_averaged=not weights.is_averaged,
        compactness=compactness,
    )


def _have_same_tensors(one: Weights, other: Weights) -> bool:
    """Two candidates hold the very same objects if one only wraps the other."""
    return [id(value) for value in one.values.values()] == [id(value) for value in other.values.values()]


def _left_for(name: str, fitting: Fitting, everything: list[Weights], taken_paths: list[str]) -> list[Weights]:
    """Return the candidates that no module has taken and that fit this one. An average goes only to an average."""
    left = [weights for weights in everything if weights.path not in taken_paths]
    if taken_paths:  # the whole file includes what has been taken
        left = [weights for weights in left if weights.path]
    is_averaged = finding.is_averaged_name(name)
    return [weights for weights in left if weights.is_averaged == is_averaged and fitting.overlap(weights).shapes]


def _refuse_equal_claims(name: str, weights: Weights, peers: Mapping[str, Fitting], label: str) -> None:
    """Refuse to guess whose the weights are. The `peers` are `name` and the modules that share its turn."""
    filled = peers[name].overlap(weights).shapes
    if not filled:
        return
    for other, fitting in peers.items():
        if other != name and fitting.overlap(weights).shapes == filled:
            raise MismatchError(
                f"The weights in {label} fit {name} and {other} equally well. "
                f"Say whose they are, as in parts={ {name: weights.path} }."
            )
