"""Fetching from the Hugging Face Hub only the files that a read needs."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from torchkeep.errors import NotFoundError, StorageError, TorchkeepError, UnsupportedError, UsageError, warn
from torchkeep.foreign import dcp, folders, hugging_face
from torchkeep.foreign.documents import stays_inside
from torchkeep.storage.local import LocalStore
from torchkeep.storage.store import join

_SOURCE = re.compile(r"(?i:hf)://([\w.-]+/[\w.-]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*?))?/?")
_ABSENT = {"RepositoryNotFoundError", "RevisionNotFoundError"}


def download(source: str) -> str:
    found = _SOURCE.fullmatch(source)
    if not found or (found[3] and not stays_inside(found[3])):
        raise UsageError(f"{source} is not of the form hf://owner/name[@revision][/path].")
    repository, revision, path = found[1], found[2] and unquote(found[2]), found[3] or ""
    try:
        import huggingface_hub
    except ImportError:
        raise UnsupportedError(f'Reading {source} needs huggingface_hub: pip install "torchkeep[hub]"') from None
    try:
        return str(_fetch(source, repository, revision, path))
    except TorchkeepError:
        raise
    except Exception as error:  # Its errors share no base, and change with its HTTP library.
        kind = type(error).__name__
        if kind == "HFValidationError":
            raise UsageError(f"{source} does not name a repository: {error}") from None
        if kind in _ABSENT:
            raise NotFoundError(
                f"{source} does not exist, or is private. Check the name and revision, or run `hf auth login`."
            ) from None
        if kind == "GatedRepoError":
            raise StorageError(f"{source} is gated. Accept its terms on the Hub, and run `hf auth login`.") from None
        # The text of an error may hold a signed URL.
        status = getattr(getattr(error, "response", None), "status_code", None)
        fact = f"HTTP {status}" if status else getattr(error, "strerror", None) or kind
    cached = _cached(repository, revision, path)
    if cached is None:
        raise StorageError(f"Could not download {source}: {fact}. Check the connection, and try again.")
    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        warn(f"Could not check {source} for changes: {fact}. Using the copy downloaded earlier, {cached}.")
    return str(cached)


def _fetch(source: str, repository: str, revision: str | None, path: str) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    listing = HfApi().model_info(repository, revision=revision, timeout=30).siblings or []
    everything = {file.rfilename for file in listing if stays_inside(file.rfilename)}
    if path in everything:
        folder, _, name = path.rpartition("/")
        wanted = [name]
    else:
        folder, prefix = path, join(path, "")
        wanted = _needed(source, [name.removeprefix(prefix) for name in everything if name.startswith(prefix)], folder)

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(repository, join(folder, name), revision=revision))

    fetched = [fetch(name) for name in wanted]
    for file in fetched:
        if ".index." in file.name and file.suffix == ".json":
            for shard in sorted(set(hugging_face.weight_map(LocalStore(file).open("")).values())):
                if join(folder, shard) in everything:
                    fetch(shard)
    # The cache's folder may hold more than was asked for now, so a single file is named where one is enough.
    return fetched[0] if len(fetched) == 1 else fetched[0].parent


def _needed(source: str, paths: Collection[str], folder: str) -> list[str]:
    names = sorted(path for path in paths if "/" not in path)
    if dcp.recognises(names):
        return [name for name in names if name.endswith((".metadata", ".distcp")) or name == "common.pt"]
    if weights := hugging_face.choose(names):
        # A repository's top is a published model, whatever its training left there.
        parts = folders.training_parts(names) if folder else {}
        return [name for first in weights.values() for name in hugging_face.siblings(first)] + list(parts.values())
    found = [name for name in names if folders.is_checkpoint_name(name) and name != "training_args.bin"]
    if len({name.rpartition(".")[0] for name in found}) == 1:
        return [min(found, key=lambda name: not name.endswith(".safetensors"))]
    if found and set(found) == set(hugging_face.siblings(found[0])):
        return found
    choices = sorted(path for path in paths if folders.is_checkpoint_name(path.rpartition("/")[2]))
    if not choices:
        raise NotFoundError(f"{source} holds no PyTorch or safetensors checkpoint. Check the name and the path.")
    raise UsageError(
        f"{source} holds {len(choices)} checkpoint files, among them {', '.join(choices[:6])}. "
        f"Pick one, such as {source.rstrip('/')}/{choices[0]}."
    )


def _cached(repository: str, revision: str | None, path: str) -> Path | None:
    from huggingface_hub import constants

    # `snapshot_download` may refuse a snapshot that lacks some of the repository's files, as ours do.
    cache = Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))
    commit = revision or "main"
    if not stays_inside(commit):
        return None
    with suppress(OSError):
        commit = (cache / "refs" / commit).read_text().strip()
    place = cache / "snapshots" / commit / path
    names = LocalStore(place).sizes()
    return place if place.is_file() or any(map(folders.is_checkpoint_name, names)) or dcp.recognises(names) else None
