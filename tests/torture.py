"""The long trials of "never lost": `python -m tests.torture --histories 10000 --kills 1000`.

The first plays random histories of several jobs, readers and machines; see `tests/histories`. The second sends a real
SIGKILL to a saving loop at random moments, and checks each resume.
"""

import argparse
import itertools
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import torchkeep as tk
from tests.histories.running import play_all
from tests.processes import Child, Died
from tests.runs import mark, mark_of, marked


def _state():
    return marked() | {"large": torch.zeros(1 << 18)}


def _save_for_ever(directory, background, reports):
    """Reports the step that it resumed from, and then each step once it is durable."""
    state = _state()
    with reports.open("a") as file, tk.Checkpointer(directory, state, keep=tk.Last(1), background=background) as ckpt:
        start = ckpt.resume().step
        assert start == 0 or (mark_of(state) == start and state["large"].eq(start).all()), f"step {start} is not whole"
        print(start, file=file, flush=True)
        for step in itertools.count(start + 1):
            mark(state, step)
            state["large"].fill_(step)
            ckpt.save(step)
            state["large"].fill_(-1)  # training goes on while the write does
            ckpt.wait()
            print(step, file=file, flush=True)


def _live_and_die(directory, generator):
    """The steps that one process reported before it was killed."""
    reports = directory.with_name("acknowledged")
    reports.write_text("")
    child = Child(_save_for_ever, directory, generator.random() < 0.5, reports)
    saves, times = generator.choice([0, 1, 2]), []
    try:
        while len(times) <= saves and child.process.is_alive():
            time.sleep(0.0005)
            if reports.read_text().count("\n") > len(times):
                times.append(time.monotonic())
        # The delay follows the speed of the disk. With no save before it, the kill may hit the clearing of leftovers.
        time.sleep(generator.uniform(0, 1.5 * (times[-1] - times[-2]) if len(times) > 1 else 0.02))
    finally:
        child.process.kill()
    try:
        child.result()  # raises what a failed resume or save raised
    except Died as death:
        if death.exitcode != -signal.SIGKILL:
            raise
    return [int(line) for line in reports.read_text().split("\n")[:-1]]


def torture(directory, kills, seed=0):
    """Counts the kills, what they left on the disk, and the losses. A resume that fails or is not whole raises."""
    generator, counts, acknowledged = random.Random(seed), Counter(), 0
    for number in range(kills + 1):  # the last life only shows what the last kill left
        before = set(directory.glob("step-*"))
        steps = _live_and_die(directory, generator)
        counts["lost"] += steps[0] < acknowledged
        counts["newer"] += steps[0] > acknowledged
        acknowledged = steps[-1]
        if number < kills:
            counts["kills"] += 1
            counts[_moment(set(directory.glob("step-*")), before)] += 1
    counts["steps"] = acknowledged
    return counts


def _moment(folders, before):
    """Where a kill landed, going by the folders that this life made. Those of earlier kills do not count again."""
    newest = max(folders - before, default=None)
    if newest and not (newest / "manifest.json").exists():
        return "writing"
    return "pruning" if newest and len(folders) > 1 else "between"


def report_histories(seeds, processes):
    """Print each failure as it is found, and then what the histories covered. Returns whether all went well."""
    counts, failures, started = Counter(), Counter(), time.monotonic()
    for outcome in play_all(seeds, processes):
        counts += outcome.counts
        if outcome.failure:
            failures[outcome.failure.kind] += 1
            print(outcome, flush=True)
    print(f"Seeds {seeds[0]} to {seeds[-1]}, in {time.monotonic() - started:.0f} s:")
    for name, count in sorted(counts.items()):
        print(f"{count:>12,} {name}")
    print(f"Histories that broke a promise: {failures.total():,}.")
    for kind, count in failures.most_common():
        print(f"{count:>12,} {kind}")
    return not failures


def report_kills(kills, seed, parent):
    """Print where the kills landed. Returns whether nothing was lost."""
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        counts = torture(Path(directory) / "run", kills, seed)
    print(
        f"{counts['kills']:,} kills in {counts['steps']:,} saves (seed {seed}): {counts['writing']:,} inside a "
        f"write, {counts['pruning']:,} between a commit and the end of pruning, {counts['between']:,} elsewhere.\n"
        f"{counts['newer']:,} resumes were newer than the last acknowledged checkpoint. Lost: {counts['lost']:,}."
    )
    return not counts["lost"]


def replay(seed):
    """Print every call and operation of one history. Returns whether it went well."""
    (outcome,) = play_all([seed], keep_traces=True)
    print("\n".join(outcome.trace))
    return not outcome.failure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2, help="how many play the histories")
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32), help="histories count up from it")
    parser.add_argument("--replay", type=int, metavar="SEED", help="only show all that happens in this history")
    parser.add_argument("--directory", help="where to make the run that is killed, to try another file system")
    options = parser.parse_args()
    results = []
    if options.replay is not None:
        results.append(replay(options.replay))
    else:
        if options.histories:
            results.append(report_histories(range(options.seed, options.seed + options.histories), options.processes))
        if options.kills:
            results.append(report_kills(options.kills, options.seed, options.directory))
    if not results:
        parser.error("give --histories, --kills or --replay")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
