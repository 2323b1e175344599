"""Samples and targets, as JSON and as Markdown."""

import math
from dataclasses import asdict, dataclass
from statistics import median


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"

    @property
    def met(self):
        return self.value >= self.at_least if self.at_most is None else self.value <= self.at_most


@dataclass(frozen=True)
class Table:
    title: str
    unit: str
    samples: dict[str, list[float]]
    targets: list[Target]


def ratio(samples, numerator, denominator):
    return median(samples[numerator]) / median(samples[denominator])


def summarize(table):
    rows = [
        {"name": name, "median": median(values), "min": min(values), "max": max(values), "samples": values}
        for name, values in table.samples.items()
    ]
    return {
        "title": table.title,
        "unit": table.unit,
        "rows": sorted(rows, key=lambda row: row["median"]),
        "targets": [{**asdict(target), "met": target.met} for target in table.targets],
    }


def markdown(results):
    workload, hardware = results["workload"], results["hardware"]
    tables = [table for group in results["groups"].values() for table in group]
    lines = [
        f"{workload['name']}, {workload['bytes'] / 1e9:.3g} GB.",
        f"{hardware['cpu']}, {hardware['cores']} cores, {hardware['memory_bytes'] / 2**30:.0f} GiB, "
        f"{hardware['system']}, {hardware['file_system']}.",
        ", ".join(f"{name} {version}" for name, version in results["versions"].items()) + ".",
    ]
    for table in tables:
        lines += ["", f"| {table['title']} | Median, {table['unit']} | Range | Samples |", "|---|--:|--:|--:|"]
        lines += [
            f"| {row['name']} | {_figure(row['median'])} | {_figure(row['min'])} to {_figure(row['max'])} "
            f"| {len(row['samples'])} |"
            for row in table["rows"]
        ]
    lines += ["", "| Target | Measured | Wanted | Met |", "|---|--:|--:|---|"]
    lines += [_target_row(target) for table in tables for target in table["targets"]]
    return "\n".join(lines)


def _target_row(target):
    wanted = f"at least {target['at_least']}" if target["at_most"] is None else f"at most {target['at_most']}"
    unit, met = target["unit"], "yes" if target["met"] else "**no**"
    return f"| {target['name']} | {_figure(target['value'])} {unit} | {wanted} {unit} | {met} |"


def _figure(value):
    """Three significant digits, but never an exponent or more than two decimals."""
    decimals = 2 - int(math.log10(max(abs(value), 1)))
    return f"{value:.{max(decimals, 0)}f}"
