"""Turning another tool's folder of checkpoints into a run."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from torchkeep.catalog.identify import identify
from torchkeep.catalog.lineage import Lineage
from torchkeep.catalog.locations import RunLocations
from torchkeep.catalog.metrics_log import MetricsLog
from torchkeep.checkpoint import recognising, series
from torchkeep.checkpoint.opening import locate, open_checkpoint
from torchkeep.checkpoint.recognising import FilePart
from torchkeep.checkpoint.series import SeriesFile
from torchkeep.errors import DamagedError, NotFoundError, TorchkeepError, UnsupportedError, UsageError, advice_reworded
from torchkeep.foreign import run_position, series_names
from torchkeep.names import has_prefix
from torchkeep.progress import bar
from torchkeep.state import unread_tensors
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools.replacing import checked_path, replacing
from torchkeep.tools.rewriting import rewrite
from torchkeep.training.metrics import extremes_with
from torchkeep.tree import Assembled, dotted, key_text
from torchkeep.weights import accounting
from torchkeep.weights.finding import is_averaged_name, is_extra_state, members

_METRIC = re.compile(r"loss|acc|score|metric|err|prec|recall|ppl|perplexity|bleu|psnr|iou|auc|f1|wer|fid|reward", re.I)
_COUNTERS = (*run_position.STEP_KEYS, *run_position.EPOCH_KEYS)
_NUMBER_AT_END = re.compile(r"(?<![\d.])(\d{1,15})(\.[a-z.]+)?$")
_METRIC_IN_NAME = re.compile(r"([a-z]\w*)=(-?\d+\.\d+(?:e-?\d+)?)", re.IGNORECASE)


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
    """Whether it has no step, so that the epochs completed stand for one."""
    skipped: str | None = None
    """Why it was not imported, if it was not."""
    unreadable: bool = False
    siblings: list[str] = field(default_factory=list)
    """The other files of the same save, such as a second model's, that gave entries too."""


class FileProgress(NamedTuple):
    """What another tool's checkpoint says about how far its run had got."""

    step: int | None
    epoch: int | None
    """How many epochs are completed."""
    metrics: dict[str, float]


def import_run(directory: PathLike, run: PathLike, *, force: bool = False) -> list[Original]:
    """Write a new run with a checkpoint for each of the folder's, and return what became of each.

    The originals are only read. One that cannot be read is skipped, and the rest are imported.
    """
    source, paths = _series_in(locate(directory))
    path = checked_path(run, [source], force, for_run=True)
    files = series.survey(source, paths)
    siblings = _siblings_by_main(files, series.survey_siblings(source, files))
    originals = [_survey(source, file, siblings) for file in files]
    _assign_steps([original for original in originals if not original.skipped])
    with replacing(path, force, for_run=True) as draft:
        draft.mkdir()
        _write_run(store_at(draft), source, [original for original in originals if not original.skipped])
        if all(original.skipped for original in originals):
            last = originals[-1]
            message = f"Nothing in {source.location()} can be imported. {last.name}: {last.skipped}"
            if any(original.unreadable for original in originals):
                raise DamagedError(message)
            raise UsageError(message)
    taken_along = {name for original in originals if not original.skipped for name in original.siblings}
    originals = [original for original in originals if original.name not in taken_along]
    originals += _unreadable_siblings(siblings, files)
    return sorted(originals, key=lambda original: (bool(original.skipped), original.step or 0))


def is_bare(tree: Any) -> bool:
    """Tell whether the tree is a state dict and nothing else."""
    return all(isinstance(value, LazyTensor) or is_extra_state(str(key)) for key, value in members(tree).items())


def position_of(tree: Any, name: str) -> FileProgress:
    """Find the step, the epochs completed and the metrics in a file's contents, or else in its name."""
    position = run_position.position_in(tree, name)
    return _progress(tree, name, position)


def _progress(tree: Any, name: str, position: run_position.Position) -> FileProgress:
    step, epoch = run_position.value_of(position.step), run_position.value_of(position.epoch)
    metrics = {key: float(value) for key, value in _METRIC_IN_NAME.findall(name)}
    if not is_bare(tree):
        for key, value in _possible_metrics(members(tree), step):
            if isinstance(value, LazyTensor) and value.shape in ((), (1,)):
                value = value.load().item()
            if isinstance(value, Real) and not isinstance(value, bool) and key not in ("step", "epoch"):
                metrics[str(key)] = float(value)
    return FileProgress(step, epoch, metrics)


def _possible_metrics(top: Mapping[Any, Any], step: int | None) -> Iterator[tuple[Any, Any]]:
    """Yield the names and values in the places where tools keep metrics. Not all of the values are numbers."""
    for key, value in top.items():
        if _METRIC.search(str(key)) and "." not in str(key):
            yield key, value
    yield from members(top.get("metrics")).items()
    lightning_callbacks = members(top.get("callbacks")).values()
    for callback in map(members, lightning_callbacks):
        if callback.get("monitor"):
            yield callback["monitor"], callback.get("current_score")
    trainer_log = members(top.get("trainer_state")).get("log_history")
    for line in map(members, members(trainer_log).values()):
        if line.get("step") == step:
            yield from line.items()


def _series_in(store: Store) -> tuple[Store, list[str]]:
    """Return the folder that holds the checkpoints to import and their paths in it, or say why there is none."""
    if identify(store).is_ours:
        raise UsageError(f"{store.location()} is torchkeep's already. Copy it with `torchkeep sync`.")
    if store.is_file():
        raise UsageError(f"{store.location()} is a file. Give its folder, or use `torchkeep convert`.")
    paths = series_names.checkpoints_in(store)
    if not paths:
        raise NotFoundError(f"There are no checkpoints in {store.location()}. Give the folder that holds them.")
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    return series_names.at(store, folder), [posixpath.relpath(path, folder or ".") for path in paths]


def _siblings_by_main(files: list[SeriesFile], further: list[SeriesFile]) -> dict[SeriesFile, list[SeriesFile]]:
    """Return the main file of each save with its siblings. A file of a sibling's subject is never a main one."""
    siblings: dict[SeriesFile, list[SeriesFile]] = {}
    side_subjects: set[tuple[str, ...]] = set()
    for file in sorted(files, key=lambda file: file.fullness, reverse=True):
        if file.has_weights and file.subject not in side_subjects:
            beside = series.siblings_of(file, [*files, *further])
            siblings[file] = [other for other in beside if other.subject and other not in siblings]
            side_subjects.update(other.subject for other in siblings[file])
    return siblings


def _unreadable_siblings(siblings: Mapping[SeriesFile, list[SeriesFile]], files: list[SeriesFile]) -> list[Original]:
    """Those in the folder itself are originals in their own right, so these are the ones in a sibling folder."""
    outside = {file.path: file for each in siblings.values() for file in each if file not in files}
    return [Original(path, skipped=str(file.error), unreadable=True) for path, file in outside.items() if file.error]


def _survey(source: Store, file: SeriesFile, siblings: Mapping[SeriesFile, list[SeriesFile]]) -> Original:
    """Look at what one original holds, without reading its weights."""
    if file.error is not None:
        return Original(file.path, skipped=str(file.error), unreadable=True)
    if not file.has_weights:
        return Original(file.path, skipped="It holds no weights.")
    if file not in siblings:
        return Original(file.path, skipped="Going by its name, it accompanies another file.")
    original = Original(file.path, siblings=[other.path for other in siblings[file] if _gives_entries(other)])
    try:
        tree = _tree_of(source, file.path)
        progress = _progress(tree, series_names.last_name(file.path), file.position)
        original.step, original.epoch, original.metrics = progress
        entries, original.left_out = _entries_of(source, original)
    except TorchkeepError as error:
        return Original(file.path, skipped=str(error), unreadable=True)
    original.entries = list(entries)
    return original


def _gives_entries(sibling: SeriesFile) -> bool:
    """The random state is made of tensors too, but is no model."""
    return bool(sibling.roles) and {"rng", "random"}.isdisjoint(sibling.subject)


def _tree_of(source: Store, path: str) -> Any:
    return open_checkpoint(series_names.at(source, path)).tree


def _entries_of(source: Store, original: Original) -> tuple[dict[str, Any], list[str]]:
    """Return the entries that an original and its siblings become, and the paths of all else that they hold."""
    entries: dict[str, Any] = {}
    left_out = []
    for path in (original.name, *original.siblings):
        tree = _tree_of(source, path)
        parts = recognising.restorable_parts(tree)
        prefix = ""
        if path != original.name:
            subject = "_".join(series_names.subject_of(path))
            parts, prefix = _as_siblings_parts(parts, subject, entries), f"{subject}: "
        for part in parts.values():
            _refuse_what_is_no_value(part, str(source.location(path)))
        entries |= {name: part.state for name, part in parts.items()}
        left_out += [prefix + key for key in _left_out(tree, "", parts.values(), original.metrics)]
    return entries, left_out


def _refuse_what_is_no_value(part: FilePart, label: str) -> None:
    """A run with a weight missing, or with a shard or a placeholder in its place, would look whole."""
    pending = [(part.path, part.state)]
    for path, node in pending:
        if unread_tensors.is_unread_tensor(node):
            raise UnsupportedError(f"Cannot import {path} of {label}: {unread_tensors.why_no_tensor(node)}.")
        pending += [(dotted(path, key_text(key)), inner) for key, inner in members(node).items()]
    if part.role == "model":
        # A tensor on the meta device shows only once it is built. It has no parts, so nothing is read for that.
        state = {
            name: value.build() if isinstance(value, Assembled) and not value.parts else value
            for name, value in members(part.state).items()
        }
        with advice_reworded({"with --skip": "with `torchkeep convert --skip`"}):  # `import` has no such option
            accounting.refuse_stand_ins(state, label)


def _as_siblings_parts(parts: dict[str, FilePart], subject: str, taken: Mapping[str, Any]) -> dict[str, FilePart]:
    """Name a sibling's model for the file's subject. An average's optimizer is only a copy, and is left out."""
    named = {}
    for position, (name, part) in enumerate(parts.items()):
        if part.role != "model" and is_averaged_name(subject):
            continue
        if part.role == "model" and position == 0:
            name = subject
        while name in taken or name in named:
            name = f"{subject}_{name}"
        named[name] = part
    return named


def _left_out(node: Any, path: str, parts: Collection[FilePart], metrics: Collection[str]) -> Iterator[str]:
    """Yield the outermost paths that went into no entry, and are no step, epoch or metric."""
    own = [part for part in parts if part.path == path]
    if own:
        yield from (dotted(path, name) for name in own[0].left_out if name not in (*_COUNTERS, *metrics))
    elif not path or any(has_prefix(part.path, path) for part in parts):
        for key, inner in members(node).items():
            is_recorded = key in (*_COUNTERS, *metrics) and not members(inner)
            if not is_recorded and not (key == "metrics" and set(members(inner)) <= set(metrics)):
                yield from _left_out(inner, dotted(path, key_text(key)), parts, metrics)
    else:
        yield path


def _assign_steps(originals: list[Original]) -> None:
    """Give each original a step, or skip it.

    Steps, epochs and bare numbers in names are different scales, so the whole run is counted in one of them.
    """
    if all(original.step is None for original in originals):
        counts_epochs = any(original.epoch is not None for original in originals)
        for original in originals:
            original.counts_epochs = counts_epochs
            if counts_epochs:
                original.step = original.epoch
            elif number := _NUMBER_AT_END.search(original.name):
                original.step = int(number[1])
    for original in originals:
        if original.step is None:
            original.step = 0
            if len(originals) > 1:
                original.skipped = "Neither its contents nor its name give a step."


def _write_run(run: Store, source: Store, originals: list[Original]) -> None:
    """Import the originals in the order of their steps. Of several at one step, the fullest that can be read wins."""
    locations, lineage = RunLocations(run), Lineage()
    log = MetricsLog(locations.directory)
    in_order = sorted(originals, key=lambda original: (original.step, -len(original.entries)))
    imported_at: dict[int | None, str] = {}
    for original in in_order:
        if original.step in imported_at:
            original.skipped = f"{imported_at[original.step]} is at the same step."
            continue
        original.metrics = _metrics_at(original.step, in_order)
        try:
            _write_checkpoint(locations, lineage, source, original)
        except DamagedError as error:
            original.skipped = str(error)
            original.unreadable = True
            continue
        imported_at[original.step] = original.name
        if original.metrics:
            log.add(original.step or 0, original.epoch, original.metrics)
    log.flush()


def _metrics_at(step: int | None, originals: list[Original]) -> dict[str, float]:
    """Join the metrics of all originals at a step. Where they disagree, the earliest in the list is right."""
    metrics: dict[str, float] = {}
    for original in reversed(originals):
        if original.step == step:
            metrics |= original.metrics
    return metrics


def _write_checkpoint(locations: RunLocations, lineage: Lineage, source: Store, original: Original) -> None:
    step, store = original.step or 0, locations.directory
    earlier_extremes = {}
    if lineage.parent is not None:
        earlier_extremes = dict(lineage.parent.extremes)
    extremes = extremes_with(earlier_extremes, original.metrics, step, original.epoch)
    entries, _ = _entries_of(source, original)
    manifest = lineage.next_manifest(step=step, epoch=original.epoch, metrics=original.metrics, extremes=extremes)
    with locations.adding(store, manifest) as folder, bar(original.name, None) as advance:
        manifest = rewrite(entries, store, folder, manifest, advance)
        locations.commit(store, folder, manifest)
    lineage.note_committed(manifest)
