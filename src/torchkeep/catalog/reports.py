"""Metrics that were added to checkpoints after they were saved. Each *report* is one small file in `reports/`.

A report is written once, under a name that no other has, and is never changed or deleted. So any number of processes
may add reports without a lock, and two places are brought into step by copying the files that either lacks.

A report names the save that it is about, and not only its step. It therefore holds for every copy of that checkpoint,
outlives it, and says nothing of another checkpoint at the same step. A file is read only when its contents are needed.
"""

import errno
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from torchkeep.errors import DamagedError, StorageError, TorchkeepError, UsageError
from torchkeep.manifest.checksummed import matches_its_checksum, with_checksum
from torchkeep.manifest.hashing import digest
from torchkeep.manifest.manifest import Manifest, expect, number_from_json, number_to_json
from torchkeep.storage.store import UNPUBLISHED, Store, join, read_bytes
from torchkeep.storage.threads import run_all

FOLDER = "reports"

_NAME = re.compile(r"(?P<save>step-\d{8,}-[0-9a-f]{16})-[0-9a-f]{8}\.json", re.ASCII)
_LARGEST = 4 << 20
_REMOTE_READS_AT_ONCE = 16


class Report(NamedTuple):
    """What one file holds. docs/format.md describes each field."""

    run: str
    writer: str
    sequence: int
    step: int
    epoch: int | None
    number: int
    """More than that of any report on the same save that its writer knew of. The highest has the last word."""
    metrics: dict[str, float]

    def to_bytes(self) -> bytes:
        metrics = {name: number_to_json(value) for name, value in self.metrics.items()}
        return with_checksum({"format": "torchkeep report", **self._asdict(), "metrics": metrics})


@dataclass(eq=False)
class _ReportFile:
    store: Store
    name: str
    size: int
    report: Report | None = None
    problem: TorchkeepError | None = None
    """Why it could not be read. While both this and `report` are `None`, nobody has tried."""

    def read(self) -> None:
        if self.report is None and self.problem is None:
            try:
                self.report = _parse(self.contents())
            except TorchkeepError as error:
                self.problem = error.with_traceback(None)
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
                self.problem = self._damage("it is not a valid report")

    def contents(self) -> bytearray:
        reader = self.store.open(join(FOLDER, self.name))
        if reader.size > _LARGEST:
            raise self._damage("it is far too large")
        data = read_bytes(reader)
        if not matches_its_checksum(data):
            raise self._damage("it does not match its checksum")
        return data

    def _damage(self, fact: str) -> DamagedError:
        return DamagedError(f"{self.store.location(join(FOLDER, self.name))} is damaged: {fact}.")


@dataclass(frozen=True)
class Reports:
    """The reports that one or more places held when they were listed.

    A report that cannot be read raises nothing here, since an evaluator's mishap must not stop training. Whoever acts
    on the metrics asks for `problems_with` the checkpoint.
    """

    files: Mapping[str, _ReportFile] = field(default_factory=dict)
    listing_error: StorageError | None = None

    def __or__(self, other: "Reports") -> "Reports":
        """Those of both. A report that both have is read from the left one's place, unless it has been read."""
        read = {name: file for name, file in other.files.items() if file.report is not None}
        return Reports({**other.files, **self.files, **read}, self.listing_error or other.listing_error)

    def metrics_for(self, manifest: Manifest) -> dict[str, float]:
        """What has been reported for a checkpoint. Of two values of one metric, the later counts."""
        return {name: value for report in self.about(manifest) for name, value in report.metrics.items()}

    def added_to(self, manifest: Manifest) -> Manifest:
        """The manifest as if it had been saved with its reports. That is for ranking it, and is never written."""
        reported = self.metrics_for(manifest)
        if not reported:
            return manifest
        return replace(manifest, metrics=manifest.metrics | reported)

    def about(self, manifest: Manifest) -> list[Report]:
        """The readable reports on a checkpoint, oldest first."""
        return _read(self._files_about(manifest))

    def problems_with(self, manifest: Manifest) -> list[TorchkeepError]:
        """Why the checkpoint may have metrics that are not known."""
        files = self._files_about(manifest)
        _read(files)
        return [problem for problem in (self.listing_error, *(file.problem for file in files)) if problem is not None]

    def up_to(self, end: Manifest) -> list[Report]:
        """One report with all that is known of each ancestor of `end`, pruned or not, in the order of their saves."""
        merged: dict[tuple[int, int], Report] = {}
        for report in _read(self.files.values()):
            if report.run == end.run and report.sequence <= end.lineage.get(report.writer, -1):
                earlier = merged.get((report.step, report.sequence), report)
                merged[report.step, report.sequence] = report._replace(metrics=earlier.metrics | report.metrics)
        return [merged[save] for save in sorted(merged)]

    def _files_about(self, manifest: Manifest) -> list[_ReportFile]:
        if not self.files:
            return []
        return self._files_by_save.get(_name_of_save(manifest), [])

    @cached_property
    def _files_by_save(self) -> dict[str, list[_ReportFile]]:
        by_save: dict[str, list[_ReportFile]] = {}
        for name, file in self.files.items():
            by_save.setdefault(name.rpartition("-")[0], []).append(file)
        return by_save


def list_reports(store: Store, earlier: Reports | None = None) -> Reports:
    """List a run's reports. Those that `earlier` has read are not read again."""
    known = earlier.files if earlier else {}
    try:
        sizes = store.sizes(FOLDER)
    except StorageError as error:
        return Reports(known, error)
    files = {}
    for name, size in sizes.items():
        if _NAME.fullmatch(name):
            report = known[name].report if name in known else None
            files[name] = _ReportFile(store, name, size, report)
    return Reports(files)


def add_report(store: Store, manifest: Manifest, metrics: dict[str, float], known: Reports) -> None:
    """Write a report on a checkpoint, durably. It comes after those on that checkpoint in `known`."""
    number = 1 + max((report.number for report in known.about(manifest)), default=0)
    report = Report(manifest.run, manifest.writer, manifest.sequence, manifest.step, manifest.epoch, number, metrics)
    data = report.to_bytes()
    if len(data) > _LARGEST:
        raise UsageError(f"A report to {store.location()} takes over {_LARGEST >> 20} MiB. Report fewer metrics.")
    store.make_folder(FOLDER)
    store.publish(join(FOLDER, f"{_name_of_save(manifest)}-{secrets.token_hex(4)}.json"), data)


def copy_reports(source: Reports, destination: Store, there: Reports) -> list[TorchkeepError]:
    """Copy the reports that the destination lacks, or has in another size. Returns why any could not be read."""
    for reports in (source, there):
        if reports.listing_error is not None:
            raise reports.listing_error
    problems: list[TorchkeepError] = []
    for name, file in sorted(source.files.items()):
        if name in there.files and there.files[name].size == file.size:
            continue
        try:
            data = bytes(file.contents())
        except (DamagedError, StorageError) as error:
            if isinstance(error, StorageError) and error.errno != errno.EACCES:
                raise
            problems.append(error)
            continue
        put_report(destination, name, data)
    return problems


def put_report(store: Store, name: str, data: bytes) -> None:
    """Write a copy of another place's report."""
    store.make_folder(FOLDER)
    store.delete(join(FOLDER, name + UNPUBLISHED))  # an interrupted copy may have left it
    store.publish(join(FOLDER, name), data)


def _name_of_save(manifest: Manifest) -> str:
    """How the names of a save's reports begin. The writer is hashed, since a manifest may give any text for it."""
    save = json.dumps([manifest.run, manifest.writer, manifest.sequence])
    return f"step-{manifest.step:08d}-{digest(save.encode())}"


def _read(files: Iterable[_ReportFile]) -> list[Report]:
    """The readable ones, oldest first. Reports that were written at the same moment are ordered by name."""
    by_name = sorted(files, key=lambda file: file.name)
    remote = [file for file in by_name if file.report is None and file.store.local_path is None]
    if len(remote) > 1:
        run_all([file.read for file in remote], _REMOTE_READS_AT_ONCE)
    for file in by_name:
        file.read()
    return sorted((file.report for file in by_name if file.report), key=lambda report: report.number)


def _parse(data: bytearray) -> Report:
    fields = json.loads(data)
    return Report(
        run=expect(fields["run"], str),
        writer=expect(fields["writer"], str),
        sequence=expect(fields["sequence"], int),
        step=expect(fields["step"], int),
        epoch=expect(fields["epoch"], int, None),
        number=expect(fields["number"], int),
        metrics={name: number_from_json(value) for name, value in fields["metrics"].items()},
    )
