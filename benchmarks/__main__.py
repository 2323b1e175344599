"""Measure torchkeep, its peers and the hardware's floors in one run. Prints Markdown and writes JSON."""

import argparse
import importlib
import json
import multiprocessing
import pkgutil
import sys
import tempfile
from pathlib import Path

from benchmarks import groups, machine, report, workload
from benchmarks.measure import Setup

GROUPS = [module.name for module in pkgutil.iter_modules(groups.__path__)]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"any of {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="samples of each contender (default: %(default)s)")
    parser.add_argument("--tiny", action="store_true", help="a small model, only to check that everything runs")
    parser.add_argument("--directory", type=Path, default="build", help="on the disk to measure (default: build)")
    parser.add_argument("--json", type=Path, default="build/bench.json", help="(default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.groups if name not in GROUPS]:
        parser.error(f"no group is called {unknown[0]!r}; choose from {', '.join(GROUPS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main():
    arguments = parse_arguments()
    size = workload.TINY if arguments.tiny else workload.GPT2_SMALL
    if arguments.tiny:
        multiprocessing.set_forkserver_preload(["benchmarks.preloaded"])
    for directory in (arguments.directory, arguments.json.parent):
        directory.mkdir(parents=True, exist_ok=True)

    tables = {}
    for name in arguments.groups or GROUPS:
        print(f"Measuring {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.directory) as scratch:
            setup = Setup(size, arguments.rounds, Path(scratch).resolve())
            tables[name] = importlib.import_module(f"{groups.__name__}.{name}").run(setup)

    results = {
        "workload": {"name": size.name, "bytes": workload.state_bytes(size)},
        "hardware": machine.hardware(arguments.directory),
        "versions": machine.versions(),
        "groups": {name: [report.summarize(table) for table in group] for name, group in tables.items()},
    }
    arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    print(report.markdown(results))
    print(f"Wrote {arguments.json}", file=sys.stderr)


if __name__ == "__main__":
    main()
