"""From the names in a file to the names in a model. Nothing here looks at a tensor's values.

A name goes through the user's `rename`, loses the segments that wrappers added, and then follows the convention of
the model's library, if that has one. Where that is not enough, `suggest` works out a `rename` from the shapes.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from torch import nn

from torchkeep.errors import UsageError
from torchkeep.names import has_prefix
from torchkeep.state.wrappers import WRAPPERS
from torchkeep.weights import adapter_names, transformers_private

Rename = Mapping[str, str | None] | Callable[[str], str | None]
Segments = tuple[str, ...]
Shapes = Mapping[str, tuple[int, ...]]

AS_TRANSFORMERS_READS = "named as transformers reads them"

_MOST_SEGMENTS = 64
_MOST_ALIKE = 32
"""An ending that more of the model's names share, with the same shape, says nothing about where a name belongs."""
_MOST_SUGGESTED = 6


def targets(
    names: Iterable[str], model_names: Collection[str], rename: Rename | None
) -> tuple[dict[str, str], list[str]]:
    """Return where each name goes unless `rename` drops it, and the prefixes in `rename` that no name has."""
    unused_prefixes: list[str] = []
    if callable(rename):
        plain_names = unwrapped({name: name for name in names}, model_names)
        renamed = {name: rename(plain) for name, plain in plain_names.items()}
    else:
        if not isinstance(rename, Mapping | None) or not all(isinstance(prefix, str) for prefix in rename or ()):
            raise UsageError(
                f'rename= is a function, or a mapping such as {{"encoder": "backbone"}}, not {rename!r:.80}.'
            )
        renamed, unused_prefixes = _rename_prefixes(names, rename or {})
    for name, target in renamed.items():
        if not isinstance(target, str | None):
            raise UsageError(f"rename= must give a name, or None to drop it, and gave {target!r:.80} for {name}.")
    kept = {name: target for name, target in renamed.items() if target is not None}
    return unwrapped(kept, model_names), unused_prefixes


def _rename_prefixes(names: Iterable[str], rename: Mapping[str, str | None]) -> tuple[dict[str, str | None], list[str]]:
    """Apply to each name the longest prefix that it has. Also return the prefixes that were never applied."""
    longest_first = sorted(rename, key=lambda prefix: -len(_split(prefix)))
    renamed: dict[str, str | None] = {}
    used = set()
    for name in names:
        renamed[name] = name
        for prefix in longest_first:
            rest = after_prefix(name, prefix)
            if rest is None:
                continue
            target = rename[prefix]
            if isinstance(target, str):
                target = _joined(target, rest)
            renamed[name] = target
            used.add(prefix)
            break
    return renamed, [prefix for prefix in rename if prefix not in used]


def unwrapped(names: Mapping[str, str], model_names: Collection[str]) -> dict[str, str]:
    """Return the mapping with wrappers' segments taken out of its values.

    A model may have a real child called "module", so its own names decide which segments stay.
    """
    split = {key: _split(name) for key, name in names.items()}
    if all(WRAPPERS.isdisjoint(segments) for segments in split.values()):
        return dict(names)
    placed = _Unwrapper(model_names).place((), split)
    return {key: ".".join(placed[key]) for key in names}


class _Unwrapper:
    """Goes down a file's names one segment at a time, and decides for each wrapper's segment whether it stays."""

    def __init__(self, model_names: Collection[str]) -> None:
        self._names = {_split(name) for name in model_names}
        self._modules = {segments[:count] for segments in self._names for count in range(len(segments))}

    def place(self, prefix: Segments, rests: Mapping[str, Segments]) -> dict[str, Segments]:
        """Return the whole name for each key. `prefix` is decided already, and `rests` is what follows it."""
        placed: dict[str, Segments] = {}
        by_next_segment: dict[str, dict[str, Segments]] = {}
        for key, rest in rests.items():
            if WRAPPERS.isdisjoint(rest[:-1]) or len(rest) > _MOST_SEGMENTS:
                placed[key] = prefix + rest
            else:
                by_next_segment.setdefault(rest[0], {})[key] = rest[1:]
        for segment, group in by_next_segment.items():
            readings = self._readings(prefix, segment, has_siblings=len(group) < len(rests))
            placed |= max((self.place(reading, group) for reading in readings), key=self._count_in_model)
        return placed

    def _readings(self, prefix: Segments, segment: str, has_siblings: bool) -> list[Segments]:
        """Return what the prefix may become: longer if the segment is a real child, and the same if it is a wrapper."""
        as_child = (*prefix, segment)
        if segment not in WRAPPERS:
            return [as_child]
        if as_child not in self._modules:
            return [prefix]
        if has_siblings:  # a wrapper holds all that is under its parent
            return [as_child]
        return [as_child, prefix]

    def _count_in_model(self, placed: Mapping[str, Segments]) -> int:
        return len(self._names.intersection(placed.values()))


class Convention(NamedTuple):
    """How a library names a model's weights in its files. The model declares this, so it is no guess."""

    target: Callable[[str], str | None]
    """Returns the model's name for a name in a file, or `None` if the model ignores it."""
    expects: Callable[[str], bool]
    """Tells whether a file of this kind is meant to have this name of the model."""
    note: str

    def apply(self, targets: Mapping[str, str]) -> dict[str, str]:
        followed = {name: self.target(target) for name, target in targets.items()}
        return {name: target for name, target in followed.items() if target is not None}


def convention_of(model: nn.Module, model_names: Collection[str], given: Collection[str]) -> Convention | None:
    """Return the convention of PEFT or transformers that the `given` names need to fit this model, if any."""
    if all(name in model_names for name in given):
        return None
    adapter = _adapter_convention(model, model_names, given)
    if adapter is not None:
        return adapter
    if transformers_private.is_transformers_model(model):
        return _transformers_convention(model, model_names, given)
    return None


def _adapter_convention(model: nn.Module, model_names: Collection[str], given: Collection[str]) -> Convention | None:
    """The file of a PEFT adapter has only that adapter's weights, and leaves its name out of theirs."""
    if not isinstance(getattr(model, "peft_config", None), dict):
        return None
    adapter = getattr(model, "active_adapter", None)
    if not isinstance(adapter, str):
        return None
    segment = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)")
    name_in_model = {segment.sub("", name): name for name in model_names if segment.search(name)}
    name_in_model |= {adapter_names.without_dora_suffix(short): name for short, name in name_in_model.items()}
    if not any(name in name_in_model and name not in model_names for name in given):
        return None
    own_names = set(name_in_model.values())
    return Convention(
        target=lambda name: name_in_model.get(name, name),
        expects=lambda name: name in own_names,
        note=f'as the adapter "{adapter}"',
    )


def _transformers_convention(model: nn.Module, model_names: Collection[str], given: Collection[str]) -> Convention:
    """A model with a head has its base model under a prefix, which a file may have or lack. Old files differ more."""
    base = str(getattr(model, "base_model_prefix", ""))
    model_has_base = bool(base) and any(has_prefix(name, base) for name in model_names)
    file_has_base = bool(base) and any(has_prefix(name, base) for name in given)

    def belongs_in_base(name: str) -> bool:
        module = f"{base}.{name.partition('.')[0]}"
        return any(has_prefix(other, module) for other in model_names)

    def target(name: str) -> str | None:
        if name in model_names:
            return name
        name = re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name)
        name = re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", name)
        if model_has_base and not file_has_base and belongs_in_base(name):
            name = f"{base}.{name}"
        elif file_has_base and not model_has_base:
            name = name.removeprefix(f"{base}.")
        if name not in model_names and transformers_private.may_be_unexpected(model, name):
            return None
        return name

    return Convention(target, expects=lambda name: True, note=AS_TRANSFORMERS_READS)


class _Move(NamedTuple):
    """One item of a `rename`."""

    prefix: str
    target: str


def suggest(spare: Shapes, lacking: Shapes) -> dict[str, str]:
    """Return the prefixes that would carry most of the file's spare names onto the model's lacking ones."""
    spare, lacking = dict(spare), dict(lacking)
    rename: dict[str, str] = {}
    for _ in range(_MOST_SUGGESTED):
        move = _most_supported_move(spare, lacking, rename)
        if move is None:
            break
        if not rename:
            move = _shortened(move, spare)
        moved = _moved_names(move, spare)
        landed = [name for name, target in moved.items() if target in lacking]
        same_shape = [name for name in landed if spare[name] == lacking[moved[name]]]
        if 2 * len(same_shape) > len(landed):  # biases alone agree by chance
            rename[move.prefix] = move.target
            for target in moved.values():
                lacking.pop(target, None)
        spare = {name: shape for name, shape in spare.items() if name not in moved}
    return rename


def _most_supported_move(spare: Shapes, lacking: Shapes, used_prefixes: Collection[str]) -> _Move | None:
    """A spare name supports each move that would put it on a lacking name with the same ending and shape."""
    targets_by_ending: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name, shape in lacking.items():
        for prefix, ending in _cuts(name):
            targets_by_ending.setdefault((ending, shape), []).append(prefix)
    support: Counter[_Move] = Counter()
    for name, shape in spare.items():
        for prefix, ending in _cuts(name):
            alike = targets_by_ending.get((ending, shape), [])
            if prefix not in used_prefixes and len(alike) <= _MOST_ALIKE:
                support.update(_Move(prefix, target) for target in alike)

    def merit(move: _Move) -> tuple[int, bool, int]:
        # Of equally good ones, take the shortest. But it should name what it moves, since "" would move everything.
        return support[move], move.prefix != "", -move.prefix.count(".")

    return max(support, key=merit, default=None)


def _shortened(move: _Move, names: Collection[str]) -> _Move:
    """Drop the last segments that both sides share, for as long as the move still takes the same names."""
    prefix, target = move
    while prefix and last_segment(prefix) == last_segment(target):
        under_parent = [name for name in names if after_prefix(name, parent(prefix)) is not None]
        if any(after_prefix(name, prefix) is None for name in under_parent):
            break
        prefix, target = parent(prefix), parent(target)
    return _Move(prefix, target)


def _moved_names(move: _Move, names: Iterable[str]) -> dict[str, str]:
    rests = {name: after_prefix(name, move.prefix) for name in names}
    return {name: _joined(move.target, rest) for name, rest in rests.items() if rest is not None}


def after_prefix(name: str, prefix: str) -> str | None:
    """Return what follows a prefix of whole segments, or `None` if the name lacks it. It may leave wrappers out."""
    rest = _split(name)
    for segment in _split(prefix):
        while rest and rest[0] != segment and rest[0] in WRAPPERS:
            rest = rest[1:]
        if not rest or rest[0] != segment:
            return None
        rest = rest[1:]
    return ".".join(rest)


def without_any_wrapper(name: str) -> str:
    """Take out every segment that a wrapper may have added, though a real child may be called "module" too."""
    return ".".join(segment for segment in name.split(".") if segment not in WRAPPERS)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def last_segment(name: str) -> str:
    return name.rpartition(".")[2]


def _cuts(name: str) -> list[tuple[str, str]]:
    """Return each way to cut a name into a prefix, which may be empty, and an ending."""
    segments = name.split(".")
    return [(".".join(segments[:count]), ".".join(segments[count:])) for count in range(len(segments))]


def _split(name: str) -> Segments:
    name = name.strip(".")
    if not name:
        return ()
    return tuple(name.split("."))


def _joined(prefix: str, rest: str) -> str:
    return ".".join(part for part in (prefix.strip("."), rest) if part)
