"""Reads and writes `manifest.json`, the small file whose presence makes a directory a checkpoint."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchkeep.errors import DamagedError, PartError, UnsupportedError
from torchkeep.manifest import filenames
from torchkeep.manifest.checksummed import CHECKED_FROM, OPENING, matches_its_checksum, with_checksum
from torchkeep.storage.store import Location, Store, join, read_bytes

VERSION = 1
REWIND = "rewind"
"""What a manifest requires if it is the record of a rewind, and no checkpoint."""
RANK_INDEXES = "rank-indexes"
"""What a manifest requires if ranks have written indexes of their own."""
FEATURES: frozenset[str] = frozenset({"plain-objects", "tensor-subclasses", RANK_INDEXES, REWIND})
"""The names in a manifest's `requires` that this release understands."""

# The fields that are stored as they are, with the types that each may have.
_SIMPLE_FIELDS: dict[str, tuple[type | None, ...]] = {
    "run": (str,),
    "writer": (str,),
    "created": (str,),
    "sequence": (int,),
    "revision": (int,),
    "step": (int,),
    "world_size": (int,),
    "complete": (bool,),
    "finite": (bool,),
    "bare": (bool,),
    "epoch": (int, None),
}


class JsonLimits(NamedTuple):
    """How large a checkpoint's JSON may be. Nothing past a limit is written, and nothing past one is parsed."""

    size: int
    containers: int
    """An empty list takes twenty times more memory than its text, so lists and objects are counted before parsing."""

    def excess(self, data: bytes | bytearray) -> str | None:
        """Say, for a message, which limit the data is past. Return `None` if it is within both."""
        if len(data) > self.size:
            return f"over {self.size >> 20:,} MiB"
        if len(data) > self.containers and data.count(b"[") + data.count(b"{") > self.containers:
            return f"over {self.containers:,} lists and objects"
        return None


_LIMITS = JsonLimits(size=64 << 20, containers=3_000_000)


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
    """The name of the index file."""
    hash: str
    """The hash of the index file."""
    files: dict[str, int]
    """The size of each file, the index included."""
    unknown: dict[str, Any] = field(default_factory=dict)
    """Fields that a later release wrote. A copy of the checkpoint keeps them."""

    @property
    def has_tensors(self) -> bool:
        return any(name.endswith(filenames.DATA) for name in self.files)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a checkpoint records about itself. docs/format.md describes each field."""

    requires: tuple[str, ...] = ()
    """The features that a reader must understand."""
    run: str
    """The random id of the run."""
    writer: str
    """The random id of one process, from one resume to the next."""
    sequence: int
    """Higher than that of any commit that its writer knew of."""
    lineage: dict[str, int]
    """For each writer that this checkpoint descends from, the last of its commits that it descends from."""
    left_behind: dict[str, int] | None = None
    """For each writer, the last commit that was known of and is no ancestor. The first release did not record it."""
    rewound: tuple[str, ...] = ()
    """The writers whose later commits were left behind on purpose."""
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
    places: dict[str, str] = field(default_factory=dict)
    """For a run with a spare or a mirror, the location of each and of the directory, by role."""
    world_size: int = 1
    complete: bool = True
    """False for a copy that has only some of the entries."""
    finite: bool = True
    """Whether all parameters are finite."""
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

    @property
    def is_rewind(self) -> bool:
        return REWIND in self.requires

    def descends_from(self, other: "Manifest") -> bool:
        """Return whether `other` is an ancestor of this checkpoint. A checkpoint counts as its own ancestor."""
        return other.run == self.run and other.sequence <= self.lineage.get(other.writer, -1)

    def to_bytes(self) -> bytes:
        fields = {"format": "torchkeep", "version": VERSION, **_fields_of(self)}
        if self.left_behind is None:  # a copy of one of the first release's keeps its bytes
            del fields["left_behind"], fields["rewound"]
        if not self.places:
            del fields["places"]
        fields["entries"] = {name: _fields_of(entry) for name, entry in self.entries.items()}
        fields["metrics"] = {name: number_to_json(value) for name, value in self.metrics.items()}
        fields["extremes"] = {
            name: {mode: [number_to_json(best.value), best.step, best.epoch] for mode, best in modes.items()}
            for name, modes in self.extremes.items()
        }
        fields["config"] = _config_to_json(self.config)
        data = with_checksum(fields)
        if excess := _LIMITS.excess(data):
            raise UnsupportedError(f"The config and metrics take {excess}. Move data to the state.")
        return data


def read_manifest(store: Store, folder: str) -> Manifest:
    """Read and check a manifest. One that needs a newer release is an `UnsupportedError`, and not damage."""
    reader = store.open(join(folder, filenames.MANIFEST))
    path = reader.location
    if reader.size == 0:
        raise DamagedError(f"{path} is damaged: it is empty.")
    if reader.size > _LIMITS.size:
        raise DamagedError(f"{path} is damaged: it is far too large.")
    return parse_manifest(read_bytes(reader), path)


def parse_manifest(data: bytes | bytearray, path: Location) -> Manifest:
    if not matches_its_checksum(data):
        if matches_its_checksum(data.replace(b"\r\n", b"\n")):
            raise DamagedError(
                f"{path} is damaged: its line ends were changed to Windows', as git or a transfer in text mode does. "
                "Change them back, or copy the checkpoint again as binary files."
            )
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    if excess := _LIMITS.excess(data):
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
    return opening.startswith(OPENING) and opening[CHECKED_FROM:].startswith(b',\n  "format": "torchkeep"')


def check_sizes(store: Store, folder: str, manifest: Manifest) -> None:
    """Raise `DamagedError` unless every file of the manifest is there, with the right size."""
    sizes = store.sizes(folder)
    for name, size in manifest.files.items():
        if sizes.get(name) == size:
            continue
        if filenames.PART in sizes:
            raise PartError(
                f"{store.location(folder)} holds only this machine's part of step {manifest.step}, which was saved "
                "with replicas=. Read the run's mirror, or copy that folder's files from every machine into one. Only "
                "the run itself can resume from its parts, on its machines and with replicas=."
            )
        path = store.location(join(folder, name))
        if name not in sizes:
            raise DamagedError(f"{path} is damaged: it is missing.")
        raise DamagedError(f"{path} is damaged: it has {sizes[name]:,} bytes instead of {size:,}.")


def files_held(store: Store, folder: str, manifest: Manifest) -> list[str]:
    """Return those of the manifest's files that are there, with the right size."""
    sizes = store.sizes(folder)
    return [name for name, size in manifest.files.items() if sizes.get(name) == size]


def expect(value: Any, *types: type | None) -> Any:
    """Return a value from a file if it has exactly one of these types, and raise `ValueError` if not."""
    if type(value) in types or (value is None and None in types):
        return value
    raise ValueError(f"unexpected {value!r:.40}")


def _refuse_newer(path: Location, version: int, requires: list[str]) -> None:
    unknown_features = sorted(set(requires) - FEATURES)
    if version > VERSION:
        needs = f"format {version}"
    elif unknown_features:
        needs = ", ".join(unknown_features)
    else:
        return
    raise UnsupportedError(f"{path} was written by a newer torchkeep: it needs {needs}. Upgrade torchkeep.")


def _fields_of(record: Manifest | Entry) -> dict[str, Any]:
    known = {name: value for name, value in vars(record).items() if name != "unknown"}
    return known | record.unknown


def _unknown_fields(fields: dict[str, Any], kind: type[Manifest | Entry], *also_known: str) -> dict[str, Any]:
    known = {*kind.__dataclass_fields__, *also_known} - {"unknown"}
    return {name: value for name, value in fields.items() if name not in known}


def _from_fields(fields: dict[str, Any]) -> Manifest:
    return Manifest(
        **{name: expect(fields[name], *types) for name, types in _SIMPLE_FIELDS.items()},
        lineage=_parse_commits(fields["lineage"]),
        left_behind=_parse_commits(fields["left_behind"]) if "left_behind" in fields else None,
        rewound=tuple(expect(writer, str) for writer in fields.get("rewound", ())),
        metrics={name: number_from_json(value) for name, value in fields["metrics"].items()},
        extremes={
            name: {
                mode: Extreme(number_from_json(value), expect(step, int), expect(epoch, int, None))
                for mode, (value, step, epoch) in modes.items()
            }
            for name, modes in fields["extremes"].items()
        },
        config=_config_from_json(fields["config"]),
        environment=expect(fields["environment"], dict),
        keep=fields["keep"],
        places={role: expect(location, str) for role, location in fields.get("places", {}).items()},
        entries={name: _parse_entry(entry) for name, entry in fields["entries"].items()},
        requires=tuple(fields["requires"]),
        unknown=_unknown_fields(fields, Manifest, "checksum", "format", "version"),
    )


def _parse_commits(commits: dict[str, Any]) -> dict[str, int]:
    return {writer: expect(last, int) for writer, last in commits.items()}


def _parse_entry(fields: dict[str, Any]) -> Entry:
    files = {name: expect(size, int) for name, size in fields["files"].items()}
    if fields["index"] not in files or not all(map(filenames.is_plain, files)):
        raise ValueError("a file name is not one of the checkpoint's")
    return Entry(fields["index"], expect(fields["hash"], str), files, _unknown_fields(fields, Entry))


def number_to_json(value: float) -> float | str:
    """Return a finite number as it is, and NaN or infinity as text, because strict JSON has neither."""
    if math.isfinite(value):
        return value
    return str(value)


def number_from_json(value: Any) -> float:
    if isinstance(value, str):
        return float(value)
    return expect(value, int, float)


def _config_to_json(value: Any) -> Any:
    """Tag what strict JSON lacks: infinity, NaN, and keys that are not text."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "text": str(value)}
    if isinstance(value, list):
        return [_config_to_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value and all(isinstance(key, str) for key in value):
        return {key: _config_to_json(item) for key, item in value.items()}
    return {"$": "dict", "items": [[_config_to_json(key), _config_to_json(item)] for key, item in value.items()]}


def _config_from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_config_from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: _config_from_json(item) for key, item in value.items()}
    if value["$"] == "float":
        return float(value["text"])
    return dict(_config_from_json(value["items"]))
