"""Choosing which of a file's weights to take: for one model, for the modules of a state, or with no model to go by."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torchkeep.errors import MismatchError, UsageError, warn
from torchkeep.names import as_names, has_prefix, listed, matches
from torchkeep.tree import Assembled, Saved, dotted, key_text
from torchkeep.weights import accounting, finding, listed_averages, matching
from torchkeep.weights.finding import AVERAGE_COUNTER, Weights
from torchkeep.weights.fitting import Fitting

Patterns = str | Iterable[str] | None

PRETRAINED_ENTRY = "pretrained"
"""The entry in which a checkpoint may keep what `save_pretrained` writes besides weights, as bytes by file name."""


@dataclass(frozen=True)
class Selection:
    """The weights that a tool takes from a checkpoint."""

    values: dict[str, Any]
    path: str
    is_subset: bool
    class_names: list[str]
    """The bare name of the model's class, if the checkpoint has it."""
    is_changed: bool
    """Whether names may have been changed or left out."""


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
    is_usual_throughout: bool
    """A file's own "model" comes before one that lies in another entry, as Lightning's "trainer.state_dict" does."""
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
    options = _options(tree, label, part, fitting)
    preferred = options
    if AVERAGE_COUNTER in fitting.live:  # an EMA comes last for a plain model, but it is what an AveragedModel wants
        preferred = [weights for weights in options if AVERAGE_COUNTER in weights.values] or options
    chosen = _best_fit(preferred, fitting, label)
    if not part:
        chosen = finding.as_lightning_loads(tree, chosen)
    models = [weights.path for weights in options if _has_layers(weights) or fitting.overlap(weights).names]
    return Choice(chosen, _apart_from(chosen.path, models))


def choose_for_modules(
    tree: Any, label: str, parts: Mapping[str, str], fittings: Mapping[str, Fitting]
) -> Iterator[tuple[str, Weights]]:
    """Yield the name of each module of a state with its weights. One for which nothing is left is passed over.

    A module takes the part that `parts` gives for it, or else the part with its name, or else what fits it best.
    """
    everything = _candidates(tree)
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
    tree: Any,
    label: str,
    part: str | None = None,
    rename: matching.Rename | None = None,
    only: Patterns = None,
    skip: Patterns = None,
) -> Selection:
    """Return a file's weights under their new names, with no model to go by. `only` and `skip` go by the new names.

    Every value of the part is selected, whatever its kind, unless it is left out on purpose or a warning names it.
    """
    finding.check_part(part)
    weights = model_of(tree, label, part)
    node = finding.lookup(tree, weights.path).node
    beside = set() if isinstance(node, Saved) and node.kind == "module" else accounting.bystanders(weights)
    values = replace(weights, extras=beside | accounting.counter_of_average(weights)).state_dict()
    targets, unused_prefixes = matching.targets(values, values, rename)
    if unused_prefixes:
        raise UsageError(f"Cannot rename {listed(unused_prefixes)}: no name starts so. {label} has {listed(values)}.")
    wanted, unwanted = as_names("only=", only), as_names("skip=", skip)
    for pattern in (*wanted, *unwanted):
        if not any(matches(name, [pattern]) for name in (*targets.values(), *beside)):
            raise UsageError(f"{pattern!r} matches no name in {label}. It has {listed(targets.values())}.")

    def is_wanted(name: str) -> bool:
        return (only is None or matches(name, wanted)) and not matches(name, unwanted)

    selected: dict[str, Any] = {}
    for name, target in targets.items():
        if is_wanted(target):
            if target in selected or not target:
                raise UsageError(f"{name} would be called {target!r}, which is empty or taken. Rename it otherwise.")
            selected[target] = values[name]
    if not selected:
        raise UsageError(f"That leaves none of the weights of {label}. It has {listed(values)}.")
    accounting.refuse_stand_ins(selected, label)
    left_out = sorted(name for name in beside if is_wanted(name))
    if left_out:
        warn(
            f"{listed(left_out)} in {label} is no weight, and is left out. "
            "To leave it out without this warning, name it in --skip or skip=."
        )
    is_changed = any(option is not None for option in (rename, only, skip))
    return Selection(selected, weights.path, weights.is_subset, class_names(tree, weights.path), is_changed)


def other_models(tree: Any, taken_path: str) -> list[str]:
    """Return the entries beside the one that was taken which hold another model, or an average of this one."""
    if taken_path == finding.LIGHTNINGS_WEIGHTS:  # a callback of the run has chosen these over the model's own
        return []
    paths = [weights.path for weights in finding.outermost(_candidates(tree)) if _has_layers(weights)]
    for key, value in finding.members(tree).items():  # an average may be a list of tensors, without names
        if finding.is_averaged_name(key_text(key)) and finding.members(value) and accounting.holds_tensors(value):
            paths.append(key_text(key))
    return _apart_from(taken_path, dict.fromkeys(paths))


def _apart_from(taken_path: str, paths: Iterable[str]) -> list[str]:
    """Return the paths that neither lie inside the one that was taken, nor hold it."""
    return [path for path in paths if not has_prefix(path, taken_path) and not has_prefix(taken_path, path)]


def _has_layers(weights: Weights) -> bool:
    """A loader's state or a replay buffer holds tensors too, but none that is called a weight."""
    return any(matching.last_segment(name) == "weight" for name in weights.values.keys() - weights.extras)


def class_names(tree: Any, path: str) -> list[str]:
    """Return the class of the module at this path or, for what is no module, of the checkpoint's model."""
    for place in (path, "model"):
        node, rest = finding.lookup(tree, place)
        if not rest and isinstance(node, Saved) and node.kind == "module":
            return [node.class_name.rpartition(":")[2].removeprefix("FSDP")]  # `fully_shard` renames the class
    return []


def has_pretrained_entry(tree: Any) -> bool:
    """Tell whether the tree has that entry. Another tool's file may have weights under the same name."""
    files = tree.get(PRETRAINED_ENTRY) if isinstance(tree, dict) else None
    return isinstance(files, dict) and all(map(_is_bytes, files.values()))


def _is_bytes(value: Any) -> bool:
    """Long bytes are stored as one tensor. Everything else that is assembled has more parts, or is no weight either."""
    return isinstance(value, bytes | bytearray) or (isinstance(value, Assembled) and len(value.parts) == 1)


def _candidates(tree: Any) -> list[Weights]:
    if has_pretrained_entry(tree):
        tree = {key: value for key, value in tree.items() if key != PRETRAINED_ENTRY}
    return finding.candidates(tree)


def _options(tree: Any, label: str, part: str | None, fitting: Fitting | None = None) -> list[Weights]:
    if not part:
        return _candidates(tree)
    if part == PRETRAINED_ENTRY and has_pretrained_entry(tree):
        raise MismatchError(f"{part} in {label} holds a model's config and tokenizer, and no weights. Name another.")
    average = _listed_average(tree, label, part, fitting)
    if average is not None:
        return [average]
    options = finding.candidates_under(tree, part, label)
    average = _named_average(tree, label, options, fitting)
    return options if average is None else [average]


def _listed_average(tree: Any, label: str, part: str, fitting: Fitting | None) -> Weights | None:
    """Return the part as a model if its weights are a list of tensors."""
    found = listed_averages.find_list(tree, part, label)
    if found is None:
        return None
    beside = _model_beside(tree, label, part, fitting)
    return listed_averages.as_model(tree, label, *found, beside, fitting.model if fitting else None)


def _named_average(tree: Any, label: str, options: list[Weights], fitting: Fitting | None) -> Weights | None:
    """Return the average as a model if the part is a wrapper around it, which may hold the unaveraged model too.

    ema-pytorch's has "ema_model" and "online_model", and many a hand-written one has "shadow" and "backup".
    """
    whole = options[-1]
    children = _by_child(whole)
    averaged = [child for child in children if finding.is_averaged_name(child)]
    if len(averaged) != 1:
        return None
    [child] = averaged
    if fitting is None:
        # All else has to be a copy of the same weights, or a single number, since it is not written.
        others = [shapes for other, shapes in children.items() if other != child]
        is_wrapper = whole.is_averaged and all(shapes.items() >= children[child].items() for shapes in others)
    else:
        rivals = [whole] if whole.is_averaged else options
        is_wrapper = not any(fitting.overlap(weights).names for weights in rivals)
    if not is_wrapper:
        return None

    average = finding.candidates_under(tree, dotted(whole.path, child), label)[-1]
    beside = None
    with suppress(MismatchError):  # the average has its own names, and so can do without
        beside = _model_beside(tree, label, whole.path, fitting)
    if beside is None:
        return average
    own, all_names = average.state_dict(), beside.state_dict().keys()
    if any(has_prefix(name, child) for name in all_names):  # it is only the name of a layer
        return None
    if own.keys() < all_names:
        return listed_averages.completed(average.path, own, beside, fitting.model if fitting else None)
    return average


def _by_child(weights: Weights) -> dict[str, dict[str, tuple[int, ...]]]:
    """Return the shapes of the weights under each first segment of their names. A counter beside them is left out."""
    children: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, value in weights.values.items():
        shape = tuple(getattr(value, "shape", ()))
        child, _, rest = name.partition(".")
        if rest and name not in weights.extras:
            children.setdefault(child, {})[rest] = shape
        elif shape not in ((), (1,)):
            children.setdefault("", {})[name] = shape
    return children


def _model_beside(tree: Any, label: str, part: str, fitting: Fitting | None) -> Weights | None:
    """Return the model that the average at `part` follows."""
    others = [
        weights for weights in _candidates(tree) if not has_prefix(part, weights.path) and not weights.is_averaged
    ]
    if fitting is None:
        return _most_usual(others, label) if others else None
    others = [weights for weights in others if fitting.overlap(weights).names]
    return _best_fit(others, fitting, label) if others else None


def model_of(tree: Any, label: str, part: str | None = None) -> Weights:
    """Take all of `part`. Without that, go by the entries' names: a usual one comes first, and an average last."""
    options = _options(tree, label, part)
    if not options:
        raise _no_weights_error(label)
    if part:
        return options[-1]
    return finding.as_lightning_loads(tree, _most_usual(options, label))


def _no_weights_error(label: str) -> MismatchError:
    return MismatchError(f"{label} holds no weights. Look at what it does hold with `torchkeep inspect`.")


def _most_usual(options: list[Weights], label: str) -> Weights:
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
    return best[0]


def _best_fit(options: list[Weights], fitting: Fitting, label: str, entry: str | None = None) -> Weights:
    """Return the candidate with the greatest `_Preference`, and refuse to guess between equal ones.

    `entry` is the model's name in a state, if it is part of one.
    """
    if not options:
        raise _no_weights_error(label)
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
        is_usual_throughout=all(map(finding.is_usual_name, weights.path.split("."))),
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
