"""Another tool's folder of checkpoints: what each file holds, which is furthest, and which belong to one save.

Only the files' outlines are read. The *siblings* of a file are the others of the same save, such as a second model's.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, permutations

from torchkeep.checkpoint import recognising
from torchkeep.checkpoint.opening import open_checkpoint
from torchkeep.errors import DamagedError, NotFoundError, StorageError, TorchkeepError, UnsupportedError, UsageError
from torchkeep.foreign import formats, run_position, series_names
from torchkeep.foreign.run_position import Count, Position
from torchkeep.foreign.series_names import Mark
from torchkeep.names import listed
from torchkeep.storage.store import Store
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import key_text
from torchkeep.weights.finding import is_averaged_name, members

_SCALES = ("step", "epoch", "updates", "saves")
"""What two files can be compared by, the most telling first."""


@dataclass(eq=False)
class SeriesFile:
    """One file of a series, or one folder that is a checkpoint."""

    path: str
    """Its path from the folder that was given."""
    position: Position = field(default=Position(None, None))
    roles: dict[str, str] = field(default_factory=dict)
    """For each of its parts, by path, whether that is a model, an optimizer, a scheduler or a scaler."""
    keys: frozenset[str] = frozenset()
    """The keys at its top, unless it is a bare state dict."""
    architecture: int = 0
    """A hash of the names and shapes of its first model."""
    error: TorchkeepError | None = None
    """Why it cannot be read, if it cannot."""
    mark: Mark = field(init=False)
    subject: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.mark = series_names.mark_of(self.path)
        self.subject = series_names.subject_of(self.path)

    @property
    def has_weights(self) -> bool:
        return "model" in self.roles.values()

    @property
    def fullness(self) -> tuple[bool, bool, int, bool]:
        """A sort key that is greatest for the main file of a save."""
        return (
            not self.is_averaged,
            "optimizer" in self.roles.values(),
            -len(self.subject),
            "best" not in self.mark.words,
        )

    @property
    def is_averaged(self) -> bool:
        return is_averaged_name("_".join(self.subject))

    @property
    def is_a_start(self) -> bool:
        """Whether it is named as the weights that the run began from, which may have a far higher step."""
        return not {"pretrained", "init", "initial"}.isdisjoint(self.subject)

    @property
    def counts(self) -> dict[str, int]:
        """How far it is, on each of the scales that it has."""
        step, epoch, updates, _ = self.position
        saves = series_names.save_number_in(series_names.last_name(self.path))
        counts = run_position.value_of(step), run_position.value_of(epoch), updates, saves
        return {scale: count for scale, count in zip(_SCALES, counts, strict=True) if count is not None}


def survey(store: Store, paths: Iterable[str]) -> list[SeriesFile]:
    """Look at each of these files. One that cannot be read is listed too, with its error."""
    files = [_look_at(store, path) for path in paths]
    _notice_unfinished_folders(store, files)
    _share_conventions([file for file in files if file.error is None and file.position.updates])
    return files


def survey_siblings(store: Store, files: Sequence[SeriesFile]) -> list[SeriesFile]:
    """Look at the other files that could be of the same save as one of these, in folders such as "ema_ckpt" too."""
    marks = {file.mark for file in files}
    steps = {(file.counts["step"],) for file in files if "step" in file.counts}
    seen = {file.path for file in files}
    paths = [*series_names.checkpoints_in(store), *series_names.in_sibling_folders(store)]
    found = {path: series_names.mark_of(path) for path in paths if path not in seen}
    return survey(store, [path for path, mark in found.items() if mark in marks or mark.numbers in steps])


def furthest_first(files: Sequence[SeriesFile]) -> list[list[SeriesFile]]:
    """Return the files that a run could go on from, grouped by how far they are. In a group, the fullest is first."""
    with_weights = [file for file in files if file.has_weights]
    regular = [file for file in with_weights if not file.is_averaged and not file.is_a_start]
    candidates = [file for file in regular or with_weights if file.counts or "last" in file.mark.words]
    scales = _common_scales([file for file in candidates if file.counts])

    def distance(file: SeriesFile) -> list[int]:
        return [file.counts.get(scale, -1) for scale in scales]

    in_order = sorted(candidates, key=lambda file: (distance(file), file.fullness, file.path), reverse=True)
    return [list(group) for _, group in groupby(in_order, key=distance)]


def siblings_of(file: SeriesFile, files: Iterable[SeriesFile]) -> list[SeriesFile]:
    """Return the files that were saved with this one. Two of one subject are copies, so only one of them is."""
    by_subject = {file.subject: file}
    for other in sorted(files, key=lambda other: (other.mark != file.mark, other.error is not None)):
        if are_of_one_save(file, other) and not _is_a_copy(other, file) and not other.is_a_start:
            by_subject.setdefault(other.subject, other)
    return list(by_subject.values())[1:]


def are_of_one_save(one: SeriesFile, other: SeriesFile) -> bool:
    # A job that was killed between two files leaves a "latest" of each, from different steps.
    for own, others in zip(one.position.written, other.position.written, strict=True):
        if own is not None and others is not None and own != others:
            return False
    if one.mark == other.mark:
        return True
    scales = [scale for scale in ("step", "epoch") if scale in one.counts and scale in other.counts]
    if scales == ["epoch"] and ("step" in one.counts or "step" in other.counts):  # an epoch may have several saves
        return False
    return bool(scales) and all(one.counts[scale] == other.counts[scale] for scale in scales)


def _is_a_copy(other: SeriesFile, file: SeriesFile) -> bool:
    """Tell whether it is the same model under another name, as "best_miou_iter_8.pth" beside "iter_8.pth" is."""
    if other.architecture != file.architecture or other.is_averaged:
        return False
    return other.mark != file.mark or other.mark.is_blank or "best" in other.mark.words


def _look_at(store: Store, path: str) -> SeriesFile:
    try:
        tree = open_checkpoint(series_names.at(store, path)).tree
        position = run_position.position_in(tree, series_names.last_name(path))
        parts = recognising.restorable_parts(tree).values()
    except (DamagedError, NotFoundError, UnsupportedError, UsageError) as error:
        return SeriesFile(path, error=type(error)(str(error)))  # its traceback would keep the file open
    except StorageError as error:
        if not store.is_link(path):
            raise
        return SeriesFile(path, error=NotFoundError(str(error)))  # a link called "latest", in a folder that was moved
    roles = {part.path: part.role for part in parts}
    weights = next((members(part.state) for part in parts if part.role == "model"), {})
    architecture = hash(
        frozenset((name, value.shape) for name, value in weights.items() if isinstance(value, LazyTensor))
    )
    keys = frozenset() if "" in roles else frozenset(map(key_text, members(tree)))
    return SeriesFile(path, position, roles, keys, architecture)


def _notice_unfinished_folders(store: Store, files: list[SeriesFile]) -> None:
    """A tool that writes a folder file by file, as Trainer does, may be killed between two of them."""
    folders = [file for file in files if file.mark.numbers and file.error is None and not store.is_file(file.path)]
    folders.sort(key=lambda file: (series_names.pattern_of(file.path), file.mark.numbers))
    for _, group in groupby(folders, key=lambda file: series_names.pattern_of(file.path)):
        *earlier, newest = group
        if not earlier:
            continue
        usual, own = _kinds_of_files(store, earlier[-1].path), _kinds_of_files(store, newest.path)
        if own.keys() < usual.keys():
            lacking = listed(name for kind, name in usual.items() if kind not in own)
            newest.error = DamagedError(f"{store.location(newest.path)} was cut short: it has no {lacking}.")
            newest.roles = {}


def _kinds_of_files(store: Store, folder: str) -> dict[str, str]:
    """Return a folder's files of training state, by their keys without the numbers of ranks."""
    return {key.rstrip("_0123456789"): name for key, name in formats.training_parts(store.sizes(folder)).items()}


def _share_conventions(files: list[SeriesFile]) -> None:
    """One script counts in one way, so what its optimizer's count shows has to hold for all of its files."""
    stepped = [(file, file.position.step) for file in files if file.position.step is not None]
    if stepped and all(step.value == file.position.updates for file, step in stepped):
        for file in files:
            step = Count(file.counts["updates"], "the optimizer's count, which is the step in the other files")
            file.position = file.position._replace(step=file.position.step or step)
        return
    for file, step in stepped:
        if step.value == file.position.updates and step.as_written is not None:
            file.position = file.position._replace(step=step.as_written)


def _common_scales(files: list[SeriesFile]) -> list[str]:
    """Return the scales that all of the files have or, if there is none, the one that most have."""
    how_many = {scale: sum(scale in file.counts for file in files) for scale in _SCALES}
    scales = [scale for scale in _SCALES if how_many[scale] == len(files)]
    if not scales:
        return [max(_SCALES, key=how_many.__getitem__)]
    if scales[:2] == ["step", "epoch"] and any(_step_restarts(*pair) for pair in permutations(files, 2)):
        scales[:2] = ["epoch", "step"]
    return scales


def _step_restarts(earlier: SeriesFile, later: SeriesFile) -> bool:
    """Tell whether two files show that the step is counted within each epoch."""
    first, second = earlier.counts, later.counts
    if first["epoch"] >= second["epoch"] or first["step"] <= second["step"]:
        return False
    return series_names.pattern_of(earlier.path) == series_names.pattern_of(later.path)
