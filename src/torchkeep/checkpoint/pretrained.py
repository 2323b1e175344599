"""Loading a model's weights from anywhere: find → match → verify → copy in."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from torchkeep.catalog.listing import CheckpointInfo
from torchkeep.checkpoint.opening import open_checkpoint
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import MismatchError, UsageError
from torchkeep.names import as_names, has_prefix, listed, matches
from torchkeep.state.report import LoadReport, problem_lines
from torchkeep.state.restore import RestorePlan
from torchkeep.state.wrappers import unwrap
from torchkeep.storage.locate import PathLike
from torchkeep.tensors import shards
from torchkeep.weights import finding
from torchkeep.weights.fitting import Fitting, Match
from torchkeep.weights.matching import Rename


def load_weights(
    model: nn.Module,
    source: PathLike | CheckpointInfo | Mapping[str, Any],
    *,
    part: str | None = None,
    rename: Rename | None = None,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> LoadReport:
    """Load weights from any checkpoint, without running its code. Everything is checked before the model changes.

    If the model is sharded, all its ranks call this together, and each reads its own part.

    Args:
        source: A path or URL in any format that `read` takes, a `CheckpointInfo`, a run's directory, or a mapping.
        part: The entry to take, such as "ema", or a dotted path. By default, the one that fits the model.
        rename: The model's prefix for each of the source's, on whole segments; or a function of a name. `None` drops.
        only: Prefixes or globs over the model's names. What they leave out is neither loaded nor checked.
        skip: The same, for names to leave out.
        strict: Whether anything missing, unexpected or of another shape is an error. No match at all always is.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"load_weights takes a module and then its source, and got a {type(model).__name__} first.")
    if not isinstance(part, str | None):
        raise UsageError(f'part= names an entry of the source, such as "ema", not {part!r:.80}.')
    if source is None:
        raise UsageError(
            "load_weights got None for a source. If that came from find(), the run has no such checkpoint."
        )
    patterns = None if only is None else as_names("only=", only)
    fitting = Fitting(unwrap(model), rename, patterns, as_names("skip=", skip))
    for pattern in patterns or ():
        if not any(matches(name, [pattern]) for name in fitting.own):
            raise UsageError(
                f"only= has {pattern!r}, which matches no name in the model. It has {listed(fitting.own)}."
            )

    team = Communicator(shards.ranks_holding(fitting.own.values()))
    with team.together("loading weights"):
        if isinstance(source, Mapping):
            label, tree = "the mapping", source
        else:
            opened = open_checkpoint(source, storage_options)
            label, tree = opened.label, opened.tree
        found = finding.in_part(tree, part, label) if part else list(finding.candidates(tree))
        # An EMA comes last for a plain model, but it is what an AveragedModel wants.
        alike = [weights for weights in found if "n_averaged" in fitting.own and "n_averaged" in weights.values]
        match = fitting.match(finding.choose(alike or found, fitting.fit, label, "part={}"))
        report = LoadReport(label + (f" ({', '.join(match.how)})" if match.how else ""), notes=match.notes)
        restore = RestorePlan(report, {})
        fitting.plan(restore, match)
        _judge(report, fitting, match, strict)
        restore.transfer.verify()
    with team.together("loading weights"):
        restore.apply()

    report.notes += restore.casts()
    chosen = match.weights.path
    if others := [w.path for w in found if not (has_prefix(chosen, w.path) or has_prefix(w.path, chosen))]:
        report.notes.append(f"the file also has {listed(others)}, which part= can choose")
    return report


def _judge(report: LoadReport, fitting: Fitting, match: Match, strict: bool) -> None:
    problems = problem_lines(report)
    if report.loaded and not problems:
        return
    if report.missing and (rename := fitting.suggestion(match)):
        report.notes.append(f"going by names and shapes, try rename={rename!r}")
    details = "".join(f"\n{line}" for line in [*problems, *(f"  {note}" for note in report.notes)])
    if not report.loaded:
        raise MismatchError(
            f"Nothing in {report.source} fits the model.{details}\n"
            "Check that it is the right file, or say where its names go with rename=."
        )
    if strict:
        raise MismatchError(
            f"{report.source} does not fit the model, which is unchanged.{details}\n"
            "Pass strict=False to load what fits, or leave names out with skip=[...]."
        )
