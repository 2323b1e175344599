"""Mutates small files of every format and reads them: `python -m tests.fuzzing --seconds N --seed S`.

A read must raise a `TorchkeepError` or return; where checksums cover the change, it must return the right value.
A "resealed" file has its checksums recomputed after the change, so that the parser behind them is reached.
"""

import argparse
import dataclasses
import datetime
import enum
import faulthandler
import io
import itertools
import json
import pickle
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import xxhash

import torchkeep as tk
from tests.foreign.test_torch_files import save_deflated, save_older, save_tar
from tests.runs import save_once, train, training
from tests.sameness import assert_same

NUMBERS = [0, 1, -1, 2, 3, 16, 255, 1 << 16, (1 << 31) - 1, 1 << 32, 1 << 40, 1 << 61, 1 << 63, -(1 << 63), 1 << 70]
ODD_VALUES = [None, True, 0.5, float("nan"), "", "..", "\0", "\ud800", "O", "V0", [], [[]], [-1], [1] * 70, {}]
_MANIFEST_OPENING = 34

Pair = namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Settings:
    rate: float = 0.1


@dataclasses.dataclass
class Target:
    """One way of changing the files of one checkpoint."""

    source: Path
    """The path that is read."""
    files: dict[Path, bytes]
    change: Callable
    """Takes a random generator and the sound files, and returns the changed ones."""
    checked: bool = False
    """Whether checksums cover every change, so that a read which succeeds must give the sound value."""

    def __post_init__(self):
        self.sound = tk.read(self.source)

    def attempt(self, seed):
        """Returns "refused" or "read". Whatever it raises is a fault."""
        changed = self.change(random.Random(seed), self.files)
        try:
            for path, data in changed.items():
                _overwrite(path, data)
            try:
                value = tk.read(self.source)
            except tk.TorchkeepError:
                return "refused"
        finally:
            for path in changed:
                _overwrite(path, self.files[path])
        if self.checked:
            assert_same(value, self.sound)
        return "read"


def _overwrite(path, data):
    with path.open("r+b") as file:  # emptying a file first makes some file systems flush it
        file.write(data)
        file.truncate()


def mutated(generator, sound):
    """Flips, overwrites, repeats or drops a few bytes."""
    data = bytearray(sound)
    for _ in range(generator.choice([1, 1, 1, 2, 4])):
        if not data:
            break
        at, other, size = generator.randrange(len(data)), generator.randrange(len(data)), generator.randint(1, 24)
        match generator.randrange(12):
            case 0 | 1 | 2:
                data[at] ^= 1 << generator.randrange(8)
            case 3 | 4:
                data[at] = generator.choice([generator.randrange(256), data[other]])
            case 5 | 6:
                width = generator.choice([1, 2, 4, 8])
                data[at : at + width] = (generator.choice(NUMBERS) % 256**width).to_bytes(width, "little")
            case 7:
                digits = re.compile(rb"\d+").search(data, at)
                if digits:
                    data[digits.start() : digits.end()] = b"%d" % generator.choice(NUMBERS)
            case 8:
                data[at : at + size] = data[other : other + size]
            case 9:
                data[at:at] = data[other : other + size]
            case 10:
                del data[at : at + size]
            case 11:
                del data[at:]
    return bytes(data)


def mutated_json(generator, text):
    """Drops a value, or replaces it with an odd one or another of the document's. The JSON mostly stays valid."""
    if generator.random() < 0.15:
        return mutated(generator, text)
    root = json.loads(text)
    for _ in range(generator.choice([1, 1, 2, 3])):
        places = list(_places(root))
        if not places:
            break
        (node, key), (donor, its_key) = generator.choices(places, k=2)
        alike = [other[name] for other, name in places if name == key]
        if generator.random() < 0.1:
            del node[key]
        else:
            pool = generator.choice([NUMBERS, ODD_VALUES, [donor[its_key]], alike])
            node[key] = json.loads(json.dumps(generator.choice(pool)))
    return json.dumps(root).encode()


def _places(node):
    """Yields each value in a document as its container and its key there."""
    if isinstance(node, dict):
        keys = list(node)
    elif isinstance(node, list):
        keys = range(len(node))
    else:
        return
    for key in keys:
        yield node, key
        yield from _places(node[key])


def sealed_manifest(text):
    """Returns a manifest with the right checksum, given its JSON object without one."""
    body = b"," + text[1:]
    return b'{\n  "checksum": "%s"%s' % (xxhash.xxh3_64_hexdigest(body).encode(), body)


def unsealed(manifest):
    return b"{" + manifest[_MANIFEST_OPENING + 1 :]


def vouching_for(manifest, entry, index):
    """Returns the manifest with the hash and size of a changed index, so that the index is accepted."""
    fields = json.loads(unsealed(manifest))
    listed = fields["entries"][entry]
    listed["hash"] = xxhash.xxh3_64_hexdigest(index)
    listed["files"][listed["index"]] = len(index)
    return sealed_manifest(json.dumps(fields).encode())


def _any_file(generator, files):
    path = generator.choice(sorted(files))
    return {path: mutated(generator, files[path])}


def _manifest(path, generator, files):
    return {path: sealed_manifest(mutated_json(generator, unsealed(files[path])))}


def _index(folder, generator, files):
    entry = generator.choice(["values"] * 8 + ["model", "optimizer", "rng"])
    path, manifest = folder / f"{entry}.index.json", folder / "manifest.json"
    index = mutated_json(generator, files[path])
    return {path: index, manifest: vouching_for(files[manifest], entry, index)}


def _header(generator, files):
    [(path, data)] = files.items()
    end = 8 + int.from_bytes(data[:8], "little")
    header = mutated_json(generator, data[8:end])
    return {path: len(header).to_bytes(8, "little") + header + data[end:]}


def _shard_index(path, generator, files):
    return {path: mutated_json(generator, files[path])}


def _zip_member(generator, files):
    [(path, data)] = files.items()
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as sound, zipfile.ZipFile(result, "w") as archive:
        [chosen] = generator.choices(sound.infolist(), [entry.file_size for entry in sound.infolist()])
        for entry in sound.infolist():
            contents = sound.read(entry)
            if entry is chosen:
                contents = mutated(generator, contents)
            archive.writestr(entry.filename, contents)
    return {path: result.getvalue()}


def _tar(generator, files):
    """The padding is left alone, and each header gets the checksum that fits it."""
    [(path, sound)] = files.items()
    data = bytearray(sound)
    at = generator.choice([at for at in range(0, len(sound), 512) if any(sound[at : at + 512])])
    is_header = sound[at + 257 : at + 262] == b"ustar"
    used = 160 if is_header else len(sound[at : at + 512].rstrip(b"\0"))
    data[at : at + used] = mutated(generator, sound[at : at + used])[:used].ljust(used, b"\0")
    if is_header:
        data[at + 148 : at + 156] = b" " * 8
        data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return {path: bytes(data)}


def _tensors():
    base = torch.arange(12.0).view(3, 4)
    return {"whole": base, "turned": base.t(), "row": base[1], "one": torch.tensor(2.0)}


def _arrays():
    return {
        "floats": np.arange(6.0).reshape(2, 3),
        "fortran": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
        "records": np.zeros(2, [("a", "u1"), ("b", "U2")]),
        "none": np.zeros((0, 2)),
    }


def _plain_values():
    return {
        "arrays": [_arrays(), np.float32(1.5), np.dtype("i4")],
        "containers": [(1, "a"), {2}, frozenset([(3,)]), deque([4], 5), slice(1, 2), range(3), Counter(a=1)],
        "mappings": [OrderedDict(a=1), defaultdict(list, b=[]), {(1, 2): None}],
        "scalars": [1 << 70, float("inf"), 1j, b"ab", bytearray(b"c"), Decimal("1.5"), Fraction(1, 3), Path("a")],
        "times": [datetime.datetime(2020, 1, 2), datetime.timedelta(1)],
        "namespace": argparse.Namespace(rate=0.1),
    }


def _values():
    return {
        **_plain_values(),
        "tensors": [_tensors(), torch.ones(0, 2), torch.ones(2, dtype=torch.bfloat16), torch.eye(2).to_sparse()],
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "torch": [torch.Size([1, 2]), torch.float16, torch.device("cpu")],
    }


def targets(directory):
    """Writes the sound files, and returns each way of changing them by name."""
    found = {}

    def add(name, source, change=_any_file, checked=False):
        paths = sorted(source.iterdir()) if source.is_dir() else [source]
        found[name] = Target(source, {path: path.read_bytes() for path in paths}, change, checked)

    def written(name, save, value):
        save(value, directory / name)
        return directory / name

    torch.manual_seed(0)
    state = training()
    train(state, 1)
    state["values"] = _values() | {
        "instances": [Pair(1, 2), Colour.RED, Settings()],
        "long": [bytes(70_000), np.zeros(9000), torch.Generator()],
    }
    ours = Path(save_once(directory / "run", state, keep=tk.Last(2), config={"rate": float("inf"), 1: [2]}))
    add("checkpoint", ours, checked=True)
    add("manifest, resealed", ours, partial(_manifest, ours / "manifest.json"))
    found["manifest, resealed"].source = ours.parent  # through the run, which compares manifests
    add("index, resealed", ours, partial(_index, ours))

    flat = {name: tensor.contiguous().clone() for name, tensor in _tensors().items()} | {"none": torch.ones(0, 2)}
    add("safetensors", written("flat.safetensors", safetensors.torch.save_file, flat))
    add("safetensors header", directory / "flat.safetensors", _header)
    (directory / "shards").mkdir()
    written("shards/part.safetensors", safetensors.torch.save_file, flat)
    index = directory / "shards/model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(flat, "part.safetensors")}))
    add("shard index", index.parent, partial(_shard_index, index))

    pickled = _values() | {"module": torch.nn.Linear(1, 1)}
    add("zip", written("zip.pt", torch.save, _tensors()), checked=True)
    add("zip, deflated", written("deflated.pt", save_deflated, _tensors()), checked=True)
    add("zip, resealed", written("values.pt", torch.save, pickled), _zip_member)
    add("older container", written("older.pt", save_older, _values()))
    for protocol in (0, 5):
        (directory / f"{protocol}.pkl").write_bytes(pickle.dumps(_plain_values(), protocol))
        add(f"pickle {protocol}", directory / f"{protocol}.pkl")
    add("tar", written("tar.pt", save_tar, _tensors()))
    add("tar, resealed", directory / "tar.pt", _tar)

    np.savez(directory / "stored.npz", **_arrays())
    np.savez_compressed(directory / "deflated.npz", **_arrays())
    np.savez(directory / "objects.npz", **_arrays(), objects=np.array([None, {"a": 1}]))
    add("npz", directory / "stored.npz", checked=True)
    add("npz, deflated", directory / "deflated.npz", checked=True)
    add("npz, resealed", directory / "objects.npz", _zip_member)
    return found


def _origin(error):
    """Returns the innermost line of torchkeep that an error passed through, or else the line that caught it."""
    frames = traceback.extract_tb(error.__traceback__)
    origin = frames[0]
    for frame in frames:
        if "torchkeep" in Path(frame.filename).parts:
            origin = frame
    return f"{origin.filename}:{origin.lineno}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--only", default="", help="the targets whose names contain this")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    faulthandler.enable()
    counts, faults, slowest = defaultdict(Counter), set(), 0.0
    with tempfile.TemporaryDirectory() as directory:
        chosen = [(name, target) for name, target in targets(Path(directory)).items() if options.only in name]
        end = time.monotonic() + options.seconds
        for number, (name, target) in enumerate(itertools.cycle(chosen)):
            start = time.monotonic()
            if start > end:
                break
            faulthandler.dump_traceback_later(60, exit=True)  # a hang is a fault too
            seed = f"{options.seed} {number}"
            try:
                counts[name][target.attempt(seed)] += 1
            except Exception as error:
                counts[name]["faults"] += 1
                fault = f"{name}: {type(error).__name__} at {_origin(error)}"
                if fault not in faults:
                    faults.add(fault)
                    print(f"{fault}, from attempt({seed!r}): {error!r:.200}", flush=True)
            slowest = max(slowest, time.monotonic() - start)
        faulthandler.cancel_dump_traceback_later()
    counts["all"] = sum(counts.values(), Counter())
    for name, count in counts.items():
        print(f"{name:20} {count['refused']:8,} refused {count['read']:8,} read {count['faults']:6,} faults")
    print(f"The slowest took {slowest:.2f} s.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
