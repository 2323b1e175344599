"""Another tool's folder of checkpoints, as a run."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from torchkeep.catalog.lineage import Lineage
from torchkeep.catalog.locations import RunLocations
from torchkeep.catalog.metrics_log import MetricsLog
from torchkeep.checkpoint import restore_foreign
from torchkeep.checkpoint.opening import is_ours, locate
from torchkeep.errors import DamagedError, NotFoundError, TorchkeepError, UsageError
from torchkeep.foreign import formats, run_position
from torchkeep.progress import bar
from torchkeep.storage.atomic import written_whole
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools.destinations import checked_path
from torchkeep.tools.rewriting import rewrite
from torchkeep.training.metrics import extremes_with
from torchkeep.tree import Saved
from torchkeep.weights import finding
from torchkeep.weights.selecting import outermost, state_of

_METRIC = re.compile(r"loss|acc|score|metric|err|prec|recall|ppl|perplexity|bleu|psnr|iou|auc|f1|wer|fid|reward", re.I)
_IN_NAME = re.compile(r"([a-z]\w*)=(-?\d+\.\d+(?:e-?\d+)?)", re.IGNORECASE)


@dataclass
class Original:
    """One of the folder's checkpoints, and what became of it."""

    name: str
    step: int | None = None
    epoch: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    entries: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Keys that are neither state to restore nor a step, an epoch or a metric."""
    counts_epochs: bool = False
    """It has no step, so the epochs completed stand for one."""
    skipped: str | None = None
    unreadable: bool = False


def import_run(directory: PathLike, run: PathLike, *, force: bool = False) -> list[Original]:
    """The originals are only read. One that cannot be read is skipped, and the rest are imported."""
    source = _series_in(locate(directory, None))
    path = checked_path(run, [source], force, for_run=True)
    originals = [_survey(source, name) for name in run_position.others_checkpoints(source)]
    _place(originals)
    with written_whole(path, replace=force) as draft:
        draft.mkdir()
        locations, lineage = RunLocations(store_at(draft)), Lineage()
        log = MetricsLog(locations.directory)
        # Of several at one step, the fullest that can be read is taken.
        placed = sorted((o for o in originals if not o.skipped), key=lambda o: (o.step, -len(o.entries)))
        taken: dict[int | None, str] = {}
        for original in placed:
            if original.step in taken:
                original.skipped = f"{taken[original.step]} is at the same step."
                continue
            twins = [other.metrics for other in placed if other.step == original.step]
            original.metrics = {name: value for metrics in reversed(twins) for name, value in metrics.items()}
            try:
                _add(locations, lineage, source, original)
            except DamagedError as error:
                original.skipped, original.unreadable = str(error), True
                continue
            taken[original.step] = original.name
            if original.metrics:
                log.add(original.step or 0, original.epoch, original.metrics)
        if not taken:
            kind = DamagedError if any(original.unreadable for original in originals) else UsageError
            raise kind(f"Nothing in {source.location()} can be imported. {originals[-1].name}: {originals[-1].skipped}")
        log.flush()
    return sorted(originals, key=lambda original: (bool(original.skipped), original.step or 0))


def is_bare(tree: Any) -> bool:
    """Whether it is a state dict and nothing else."""
    return all(isinstance(v, LazyTensor) or str(k).endswith("_extra_state") for k, v in finding.members(tree).items())


def position_of(tree: Any, name: str) -> tuple[int | None, int | None, dict[str, float]]:
    """The step, the epochs completed and the metrics."""
    step, epoch = run_position.step_of(tree, name), run_position.epoch_of(tree, name)
    metrics = {key: float(value) for key, value in _IN_NAME.findall(name)}
    for key, value in () if is_bare(tree) else _reports(finding.members(tree), step.value if step else None):
        if isinstance(value, LazyTensor) and value.shape in ((), (1,)):
            value = value.load().item()
        if isinstance(value, Real) and not isinstance(value, bool) and key not in ("step", "epoch"):
            metrics[str(key)] = float(value)
    return step.value if step else None, epoch.value if epoch else None, metrics


def _reports(top: Mapping[Any, Any], step: int | None) -> Iterator[tuple[Any, Any]]:
    yield from ((key, value) for key, value in top.items() if _METRIC.search(str(key)) and "." not in str(key))
    yield from finding.members(top.get("metrics")).items()
    for callback in map(finding.members, finding.members(top.get("callbacks")).values()):  # Lightning
        if callback.get("monitor"):
            yield callback["monitor"], callback.get("current_score")
    for line in finding.members(finding.members(top.get("trainer_state")).get("log_history")).values():  # Trainer
        if finding.members(line).get("step") == step:
            yield from finding.members(line).items()


def _series_in(store: Store) -> Store:
    if is_ours(store):
        raise UsageError(f"{store.location()} is torchkeep's already. Copy it with `torchkeep sync`.")
    if store.is_file():
        raise UsageError(f"{store.location()} is a file. Give its folder, or use `torchkeep convert`.")
    inner = [store.at(name) for name in store.names() if name in ("checkpoints", "ckpt") and not store.is_file(name)]
    for place in (store, *inner):
        if run_position.others_checkpoints(place):
            return place
    raise NotFoundError(f"There are no checkpoints in {store.location()}. Give the folder that holds them.")


def _survey(source: Store, name: str) -> Original:
    try:
        tree = formats.parse(source.at(name)).tree
        original = Original(name, *position_of(tree, name))
    except TorchkeepError as error:
        return Original(name, skipped=str(error), unreadable=True)
    entries, used = _entries(tree)
    original.entries = list(entries)
    told = {*used, *original.metrics, "metrics", *run_position.STEP_KEYS, *run_position.EPOCH_KEYS}
    original.left_out = [] if "" in used else [str(key) for key in finding.members(tree) if str(key) not in told]
    if not any(isinstance(entry, Saved) for entry in entries.values()):
        original.skipped = "It holds no weights."
    elif run_position.COMPANION.search(name) and len(entries) == 1:
        original.skipped = "Going by its name, it accompanies another file."
    return original


def _place(originals: list[Original]) -> None:
    """Steps, epochs and bare numbers are different scales, so a run is counted in one of them."""
    usable = [original for original in originals if not original.skipped]
    if all(original.step is None for original in usable):
        by_epoch = any(original.epoch is not None for original in usable)
        for original in usable:
            number = re.search(r"(?<![\d.])(\d{1,15})(\.[a-z.]+)?$", original.name)
            original.step = original.epoch if by_epoch else int(number[1]) if number else None
            original.counts_epochs = by_epoch
    for original in usable:
        if original.step is None and len(usable) > 1:
            original.skipped = "Neither its contents nor its name give a step."
        original.step = original.step or 0


def _entries(tree: Any) -> tuple[dict[str, Any], set[str]]:
    """What a `Checkpointer` can restore, by the names that a script would use; and the keys that it came from."""
    found: dict[str, tuple[str, Any]] = {}
    for path, node in restore_foreign._nodes(tree):
        node = restore_foreign.as_state(node)
        if not isinstance(node, dict) or not node or any(not p or path.startswith(f"{p}.") for p in found):
            continue
        if role := next((role for role, fits in restore_foreign._LOOKS_LIKE.items() if fits(path, node)), None):
            found[path] = role, node
    for weights in outermost(list(finding.candidates(tree))):
        beside = weights.path in ("callbacks", "metrics", "trainer_state") or (not weights.path and "" in found)
        if weights.path not in found and not beside:
            found[weights.path] = "model", Saved("module", "", state_of(weights))
    roles = [role for role, _ in found.values()]
    entries: dict[str, Any] = {}
    for path, (role, node) in sorted(found.items(), key=lambda item: item[1][0] != "model"):
        name = re.sub(r"(^|_)state(_dict)?$", "", path)
        name = role if not name or ("." in name and roles.count(role) == 1) else name.replace(".", "_")
        entries[path if name in entries else name] = node
    return entries, {path.partition(".")[0] for path in found}


def _add(locations: RunLocations, lineage: Lineage, source: Store, original: Original) -> None:
    step, store = original.step or 0, locations.directory
    extremes = extremes_with(lineage.parent.extremes if lineage.parent else {}, original.metrics, step, original.epoch)
    entries, _ = _entries(formats.parse(source.at(original.name)).tree)
    manifest = lineage.next_manifest(step=step, epoch=original.epoch, metrics=original.metrics, extremes=extremes)
    with locations.adding(store, manifest) as folder, bar(original.name, None) as advance:
        manifest = rewrite(entries, store, folder, manifest, advance)
        locations.commit(store, folder, manifest)
    lineage.note_committed(manifest)
