"""Decides what `force` may replace: one file that was named, or a folder that holds nothing of the user's."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchkeep.catalog import metrics_log
from torchkeep.catalog.identify import Identified, Kind, identify
from torchkeep.errors import DamagedError, NotFoundError, UnsupportedError, UsageError
from torchkeep.foreign import hugging_face, single_file
from torchkeep.foreign.documents import parse_json
from torchkeep.foreign.parsing import first_bytes
from torchkeep.manifest import filenames
from torchkeep.manifest.manifest import begins_as_a_manifest, read_manifest
from torchkeep.names import listed
from torchkeep.storage.atomic import written_whole
from torchkeep.storage.locate import PathLike, local_destination, store_at
from torchkeep.storage.store import UNPUBLISHED, Store
from torchkeep.tools.pretrained_files import ADAPTER_CONFIG, MODEL_CONFIG

CONFIG_FILES = (MODEL_CONFIG, ADAPTER_CONFIG)

_OPENING_BYTES = 512
_MARK_OF_AN_EXPORT = b'{"__metadata__":{"torchkeep":'


def checked_path(destination: PathLike, sources: Iterable[Store], force: bool, *, for_run: bool = False) -> Path:
    """Return the destination as a local path, or raise if it exists and must not be replaced.

    Even with `force`, no source, no part of a run and no unrelated file is lost. A whole run is replaced only by
    another run, which the caller announces with `for_run`.
    """
    path = local_destination(destination)
    # Unlike `path`, this also finds what "new/../old" is going to mean once "new" has been made.
    real_path = path.resolve()
    if not real_path.exists():
        return path
    if not force:
        raise UsageError(f"{path} already exists. Choose a new path, or replace it with --force (force=True).")
    existing = identify(store_at(real_path))
    for source in sources:
        _check_source_survives(path, existing, source)
    if _is_step_folder(real_path.name) or _is_step_folder(real_path.parent.name):
        raise UsageError(f"{path} is part of a run, so it is not replaced. Choose another path.")
    if real_path.is_dir():
        # Which of these the new output has too is known only once it is written.
        _check_folder(real_path, _files_in(real_path), for_run)
    return path


def check_other_files(path: Path, force: bool, names: Iterable[str]) -> None:
    """Raise before any weights are written if the folder has a file that the new one, with these others, will lack."""
    if force and path.is_dir():
        _check_folder(path, [*names, *CONFIG_FILES, *_files_of_the_model(store_at(path))], for_run=False)


@contextmanager
def replacing(path: Path, force: bool, *, for_run: bool = False) -> Iterator[Path]:
    """Do as `written_whole` does, but look once more at what would be lost. Writing may have taken a long time."""
    with written_whole(path, replace=force) as draft:
        yield draft
        if not force:
            return
        if path.is_dir():
            _check_folder(path, _files_in(draft), for_run)
        elif path.is_file() and draft.is_dir() and not single_file.recognises(store_at(path).open("")):
            raise UsageError(f"{path} is a file that is no checkpoint, so no folder replaces it. Choose another path.")


def _check_source_survives(path: Path, existing: Identified, source: Store) -> None:
    source_path = source.local_path
    if source_path is None:
        return
    if source_path.resolve().is_relative_to(path.resolve()):
        raise UsageError(f"Replacing {path} would delete the source, {source_path}. Choose another path.")
    if not path.resolve().is_relative_to(source_path.resolve()):
        return
    # An export may lie beside a run's checkpoints, and an imported run among its originals. Neither is a part of them.
    if not existing.is_ours and not identify(source).is_run:
        raise UsageError(f"{path} is inside the source, {source_path}, so it is not replaced. Choose another path.")


def _check_folder(path: Path, rewritten: Collection[str], for_run: bool) -> None:
    """Raise if replacing the folder would lose something. `rewritten` are the files that the new output has."""
    store = store_at(path)
    existing = identify(store)
    if existing.kind is Kind.NOTHING:
        return
    if existing.is_run and not for_run:
        raise UsageError(f"{path} is a run, and all its checkpoints would be lost. Choose another path.")
    if existing.is_run:
        unrelated = list(_unrelated_in_run(store))
    elif existing.is_ours:
        unrelated = _unrelated_in_checkpoint(store)
    elif hugging_face.choose(store.sizes()):
        unrelated = _unrelated_in_export(store, rewritten)
    else:
        raise UsageError(f"{path} is a folder that is no checkpoint, so it is not replaced. Choose another path.")
    if unrelated:
        raise UsageError(
            f"Replacing {path} would also delete {listed(sorted(unrelated))}. Move that, or choose another path."
        )


def _unrelated_in_run(run: Store) -> Iterator[str]:
    files = run.sizes()
    for name in run.names():
        if _is_step_folder(name) and name not in files and not run.is_link(name):
            yield from (f"{name}/{inner}" for inner in _unrelated_in_checkpoint(run.at(name)))
        elif name not in files or not (name == ".lock" or metrics_log.is_its_file(name)):
            yield name


def _unrelated_in_checkpoint(folder: Store) -> list[str]:
    """The manifest says which files are the checkpoint's. Without one, each file has to show that it is."""
    files = folder.sizes().keys()
    try:
        ours = {filenames.MANIFEST, *read_manifest(folder, "").files}
    except (NotFoundError, DamagedError, UnsupportedError):
        ours = {name for name in files if _begins_as_ours(folder, name)}
        if ours and filenames.MANIFEST in files and not _is_json(folder, filenames.MANIFEST):  # it is torn
            ours.add(filenames.MANIFEST)
    ours |= {filenames.MANIFEST + UNPUBLISHED, filenames.UNFINISHED}
    return [name for name in folder.names() if name not in ours or name not in files]


def _begins_as_ours(folder: Store, name: str) -> bool:
    if not name.endswith((filenames.MANIFEST, filenames.DATA, filenames.INDEX)):
        return False
    opening = first_bytes(folder.open(name), _OPENING_BYTES)
    is_signed = opening[filenames.signature_offset(name) :].startswith(filenames.signature(name))
    return is_signed or not opening or (name == filenames.MANIFEST and begins_as_a_manifest(opening))


def _is_json(folder: Store, name: str) -> bool:
    try:
        parse_json(folder.open(name))
    except DamagedError:
        return False
    return True


def _unrelated_in_export(folder: Store, rewritten: Collection[str]) -> list[str]:
    """A Hugging Face folder's files may go if new ones take their names, and its model and config if we wrote them."""
    model = _files_of_the_model(folder)
    may_go = set(rewritten)
    files = folder.sizes().keys()
    weights = [name for name in model if name in files and not name.endswith(".json")]
    if weights and all(_is_exported(folder, name) for name in weights):
        may_go.update(model)
        may_go.update(name for name in CONFIG_FILES if name in files and _is_exported_config(folder, name))
    return [name for name in _files_in(Path(folder.location())) if name not in may_go]


def _files_of_the_model(folder: Store) -> list[str]:
    """Return the weights that a load of this folder would read, with their index. A variant is not among them."""
    first = hugging_face.choose(folder.sizes()).get("model")
    if first is None:
        return []
    if not first.endswith(".json"):
        return hugging_face.all_shards(first)
    with suppress(DamagedError):
        return [first, *set(hugging_face.weight_map(folder.open(first)).values())]
    return [first]


def _is_exported(folder: Store, name: str) -> bool:
    opening = first_bytes(folder.open(name), _OPENING_BYTES)
    return opening[filenames.signature_offset(name) :].startswith(_MARK_OF_AN_EXPORT)


def _is_exported_config(folder: Store, name: str) -> bool:
    """An export writes its config right beside its weights, in this form. One that a user added is rarely the same."""
    text = Path(folder.location(name)).read_bytes()
    with suppress(ValueError, TypeError, RecursionError):
        config = json.loads(text)
        # transformers writes the same form, so a config of its own may be either.
        return text.decode() == json.dumps(config, indent=2) + "\n" and "transformers_version" not in config
    return False


def _files_in(folder: Path) -> list[str]:
    """Return the path of each file and link under a folder, and of each empty folder."""
    if not folder.is_dir():
        return []
    paths = []
    for path in folder.iterdir():
        inside = [] if path.is_symlink() else _files_in(path)
        paths += [f"{path.name}/{inner}" for inner in inside] or [path.name]
    return paths


def _is_step_folder(name: str) -> bool:
    return filenames.step_of_folder(name) is not None
