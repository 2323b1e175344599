"""From the names in a file to the names in a model: renaming, undoing wrappers, and suggesting a rename."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from torchkeep.errors import UsageError
from torchkeep.state.wrappers import WRAPPERS

Rename = Mapping[str, str | None] | Callable[[str], str | None]
Segments = tuple[str, ...]


_MOST_ALIKE = 32
_MOST_SUGGESTED = 6


def targets(names: Iterable[str], model: Collection[str], rename: Rename | None) -> tuple[dict[str, str], list[str]]:
    """For each name that is not dropped, where it goes; and the prefixes in `rename` that no name has."""
    unused: list[str] = []
    if callable(rename):
        renamed = {name: rename(plain) for name, plain in unwrapped({name: name for name in names}, model).items()}
    else:
        if not isinstance(rename, Mapping | None) or not all(isinstance(prefix, str) for prefix in rename or ()):
            raise UsageError(
                f'rename= is a function, or a mapping such as {{"encoder": "backbone"}}, not {rename!r:.80}.'
            )
        renamed, unused = _by_prefix(names, rename or {})
    for name, target in renamed.items():
        if not isinstance(target, str | None):
            raise UsageError(f"rename= must give a name, or None to drop it, and gave {target!r:.80} for {name}.")
    return unwrapped({name: target for name, target in renamed.items() if target is not None}, model), unused


def unwrapped(names: Mapping[str, str], model: Collection[str]) -> dict[str, str]:
    """Take wrappers' segments out of the values. The model decides which of them are real children."""
    split = {key: _split(name) for key, name in names.items()}
    if all(WRAPPERS.isdisjoint(segments) for segments in split.values()):
        return dict(names)
    known = {_split(name) for name in model}
    parents = {segments[:count] for segments in known for count in range(len(segments))}

    def under(prefix: Segments, rests: dict[str, Segments]) -> dict[str, Segments]:
        done: dict[str, Segments] = {}
        groups: dict[str, dict[str, Segments]] = {}
        for key, rest in rests.items():
            if WRAPPERS.isdisjoint(rest[:-1]) or len(rest) > 64:
                done[key] = prefix + rest
            else:
                groups.setdefault(rest[0], {})[key] = rest[1:]
        for segment, group in groups.items():
            if segment not in WRAPPERS:
                ways = [(*prefix, segment)]
            elif (*prefix, segment) not in parents:
                ways = [prefix]
            else:
                # A wrapper holds all that is under its parent, so a segment with siblings is a real child.
                ways = [(*prefix, segment), prefix] if len(group) == len(rests) else [(*prefix, segment)]
            done |= max((under(way, group) for way in ways), key=lambda found: len(known & {*found.values()}))
        return done

    found = under((), split)
    return {key: ".".join(found[key]) for key in names}


def after(name: str, prefix: str) -> str | None:
    """What follows a prefix of whole segments, which may be written with or without wrappers."""
    rest = _split(name)
    for segment in _split(prefix):
        while rest and rest[0] != segment and rest[0] in WRAPPERS:
            rest = rest[1:]
        if not rest or rest[0] != segment:
            return None
        rest = rest[1:]
    return ".".join(rest)


def suggest(spare: Mapping[str, tuple[int, ...]], lacking: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """The prefixes that would carry most of the file's spare names onto the model's lacking ones, going by shapes."""
    spare, lacking = dict(spare), dict(lacking)
    rename: dict[str, str] = {}
    for _ in range(_MOST_SUGGESTED):
        by_ending: dict[tuple[str, tuple[int, ...]], list[str]] = {}
        for name, shape in lacking.items():
            for prefix, ending in _cuts(name):
                by_ending.setdefault((ending, shape), []).append(prefix)
        votes = Counter(
            (prefix, target)
            for name, shape in spare.items()
            for prefix, ending in _cuts(name)
            if prefix not in rename and len(alike := by_ending.get((ending, shape), ())) <= _MOST_ALIKE
            for target in alike
        )
        if not votes:
            break
        # Of equally good ones, the shortest; and one that names what it moves, since "" would move everything.
        prefix, target = max(votes, key=lambda pair: (votes[pair], bool(pair[0]), -pair[0].count(".")))
        while prefix and not rename and _last(prefix) == _last(target) and _covers_same(prefix, spare):
            prefix, target = prefix.rpartition(".")[0], target.rpartition(".")[0]
        moved = {name: _joined(target, rest) for name in spare if (rest := after(name, prefix)) is not None}
        agree = [spare[name] == lacking[to] for name, to in moved.items() if to in lacking]
        if 2 * sum(agree) > len(agree):  # biases alone agree by chance
            rename[prefix] = target
            for name in moved.values():
                lacking.pop(name, None)
        spare = {name: shape for name, shape in spare.items() if name not in moved}
    return rename


def _covers_same(prefix: str, names: Iterable[str]) -> bool:
    """Whether the prefix's parent holds no name that the prefix does not."""
    parent = prefix.rpartition(".")[0]
    return all(after(name, prefix) is not None for name in names if after(name, parent) is not None)


def _by_prefix(names: Iterable[str], rename: Mapping[str, str | None]) -> tuple[dict[str, str | None], list[str]]:
    longest_first = sorted(rename, key=lambda prefix: -len(_split(prefix)))
    renamed: dict[str, str | None] = {}
    used = set()
    for name in names:
        renamed[name] = name
        for prefix in longest_first:
            if (rest := after(name, prefix)) is not None:
                target = rename[prefix]
                renamed[name] = _joined(target, rest) if isinstance(target, str) else target
                used.add(prefix)
                break
    return renamed, [prefix for prefix in rename if prefix not in used]


def _cuts(name: str) -> list[tuple[str, str]]:
    segments = name.split(".")
    return [(".".join(segments[:count]), ".".join(segments[count:])) for count in range(len(segments))]


def _split(name: str) -> Segments:
    return tuple(name.strip(".").split(".")) if name.strip(".") else ()


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _joined(prefix: str, rest: str) -> str:
    return ".".join(filter(None, (prefix.strip("."), rest)))
