"""`manifest.json`: the small file whose presence makes a directory a checkpoint. See docs/format.md."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchkeep.errors import DamagedError, UnsupportedError
from torchkeep.manifest import filenames, limits, plain
from torchkeep.manifest.hashing import DIGITS, digest
from torchkeep.storage.store import Location, Store, join, read_bytes

VERSION = 1
FEATURES: frozenset[str] = frozenset()
"""The names in a manifest's `requires` that this release understands."""
_OPENING = b'{\n  "checksum": "'
_CHECKED_FROM = len(_OPENING) + DIGITS + 1


class Extreme(NamedTuple):
    """A metric's value, and when it was reported."""

    value: float
    step: int
    epoch: int | None


Extremes = dict[str, dict[str, Extreme]]
"""For each metric, its "min" and its "max"."""


@dataclass(frozen=True)
class Entry:
    """The files of one entry of the state."""

    index: str
    hash: str
    files: dict[str, int]
    """The size of each, the index included."""
    unknown: dict[str, Any] = field(default_factory=dict)
    """Fields that a later release wrote. A copy of the checkpoint keeps them."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    requires: tuple[str, ...] = ()
    """The features that a reader must understand."""
    run: str
    writer: str
    sequence: int
    lineage: dict[str, int]
    """For each writer that this checkpoint descends from, the last of its commits that it descends from."""
    revision: int = 0
    """Counts the times that entries were dropped; such a copy keeps its writer and sequence."""
    created: str
    step: int
    epoch: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    extremes: Extremes = field(default_factory=dict)
    config: Any = None
    environment: dict[str, Any] = field(default_factory=dict)
    keep: Any = None
    """The retention rules that it was saved under."""
    world_size: int = 1
    complete: bool = True
    finite: bool = True
    bare: bool = False
    """The writer gave one module or flat state dict, which is stored as the entry "model"."""
    entries: dict[str, Entry] = field(default_factory=dict)
    unknown: dict[str, Any] = field(default_factory=dict)
    """Fields that a later release wrote. A copy of the checkpoint keeps them."""

    @property
    def files(self) -> dict[str, int]:
        return {name: size for entry in self.entries.values() for name, size in entry.files.items()}

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def descends_from(self, other: "Manifest") -> bool:
        """Every checkpoint descends from itself."""
        return other.run == self.run and other.sequence <= self.lineage.get(other.writer, -1)

    def to_bytes(self) -> bytes:
        fields = {"format": "torchkeep", "version": VERSION, **_fields_of(self)}
        fields["entries"] = {name: _fields_of(entry) for name, entry in self.entries.items()}
        fields["metrics"] = {name: spelled(value) for name, value in self.metrics.items()}
        fields["extremes"] = {
            name: {mode: [spelled(best.value), best.step, best.epoch] for mode, best in modes.items()}
            for name, modes in self.extremes.items()
        }
        fields["config"] = plain.to_json(self.config)
        body = f",{json.dumps(fields, indent=2, allow_nan=False)[1:]}\n".encode()
        data = _OPENING + digest(body).encode() + b'"' + body
        if excess := limits.MANIFEST.excess(data):
            raise UnsupportedError(f"The config and metrics take {excess}. Move data to the state.")
        return data


def read_manifest(store: Store, folder: str) -> Manifest:
    reader = store.open(join(folder, filenames.MANIFEST))
    path = reader.location
    if reader.size == 0 or reader.size > limits.MANIFEST.size:
        raise DamagedError(f"{path} is damaged: it is {'far too large' if reader.size else 'empty'}.")
    data = read_bytes(reader)
    if data[:_CHECKED_FROM] != _OPENING + digest(data[_CHECKED_FROM:]).encode() + b'"':
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    if excess := limits.MANIFEST.excess(data):
        raise DamagedError(f"{path} is damaged: it has {excess}, which is the limit.")
    try:
        fields = json.loads(data)
        _refuse_newer(path, expect(fields["version"], int), expect(fields["requires"], list))
        return _from_fields(fields)
    except UnsupportedError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: it is not a valid manifest ({error!r:.100}).") from error


def begins_as_a_manifest(opening: bytes) -> bool:
    """Whether a file's first bytes are those of one of our manifests, and not of another tool's `manifest.json`."""
    return opening.startswith(_OPENING) and opening[_CHECKED_FROM:].startswith(b',\n  "format": "torchkeep"')


def check_sizes(store: Store, folder: str, manifest: Manifest) -> None:
    sizes = store.sizes(folder)
    for name, size in manifest.files.items():
        if sizes.get(name) != size:
            fact = f"it has {sizes[name]:,} bytes instead of {size:,}" if name in sizes else "it is missing"
            raise DamagedError(f"{store.location(join(folder, name))} is damaged: {fact}.")


def expect(value: Any, *types: type | None) -> Any:
    """What a file claims is checked before it is used."""
    if (None if value is None else type(value)) not in types:
        raise ValueError(f"unexpected {value!r:.40}")
    return value


def _refuse_newer(path: Location, version: int, requires: list[str]) -> None:
    unknown = sorted(set(requires) - FEATURES)
    if version > VERSION or unknown:
        needs = f"format {version}" if version > VERSION else ", ".join(unknown)
        raise UnsupportedError(f"{path} was written by a newer torchkeep: it needs {needs}. Upgrade torchkeep.")


def _fields_of(record: Manifest | Entry) -> dict[str, Any]:
    known = {name: value for name, value in vars(record).items() if name != "unknown"}
    return known | record.unknown


def _unknown_fields(fields: dict[str, Any], kind: type[Manifest | Entry], *also_known: str) -> dict[str, Any]:
    known = {*kind.__dataclass_fields__, *also_known} - {"unknown"}
    return {name: value for name, value in fields.items() if name not in known}


def _from_fields(fields: dict[str, Any]) -> Manifest:
    simple: dict[str, tuple[type | None, ...]] = {
        **dict.fromkeys(("run", "writer", "created"), (str,)),
        **dict.fromkeys(("sequence", "revision", "step", "world_size"), (int,)),
        **dict.fromkeys(("complete", "finite", "bare"), (bool,)),
        "epoch": (int, None),
    }
    return Manifest(
        **{name: expect(fields[name], *types) for name, types in simple.items()},
        lineage={writer: expect(last, int) for writer, last in fields["lineage"].items()},
        metrics={name: _number(value) for name, value in fields["metrics"].items()},
        extremes={
            name: {
                mode: Extreme(_number(value), expect(step, int), expect(epoch, int, None))
                for mode, (value, step, epoch) in modes.items()
            }
            for name, modes in fields["extremes"].items()
        },
        config=plain.from_json(fields["config"]),
        environment=expect(fields["environment"], dict),
        keep=fields["keep"],
        entries={name: _entry(entry) for name, entry in fields["entries"].items()},
        requires=tuple(fields["requires"]),
        unknown=_unknown_fields(fields, Manifest, "checksum", "format", "version"),
    )


def _entry(fields: dict[str, Any]) -> Entry:
    files = {name: expect(size, int) for name, size in fields["files"].items()}
    if fields["index"] not in files or not all(map(filenames.is_plain, files)):
        raise ValueError("a file name is not one of the checkpoint's")
    return Entry(fields["index"], expect(fields["hash"], str), files, _unknown_fields(fields, Entry))


def spelled(value: float) -> float | str:
    """Strict JSON has no NaN or infinity."""
    return value if math.isfinite(value) else str(value)


def _number(value: Any) -> float:
    return float(value) if isinstance(value, str) else expect(value, int, float)
