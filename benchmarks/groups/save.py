"""What a checkpoint costs a model that really trains: time lost, time blocked, time until durable, bytes."""

import shutil
import threading
import warnings
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks import disk, peers, workload
from benchmarks.measure import back_free_memory, interleave, stopwatch
from benchmarks.peers import FLOOR, NO_SYNC, OURS, OVERLAP
from benchmarks.report import Table, Target, ratio

FIRST = "torchkeep, first save"


def timed(step):
    elapsed = stopwatch()
    step()
    return elapsed()


def while_training(state, step, label, save, place, counter, directory):
    """Time lost is the time blocked, plus how much longer steps take until the checkpoint is durable.

    Their usual length comes from steps just before and just after, since a shared machine's speed drifts.
    """
    back_free_memory(workload.held_bytes(state) // 2)
    usual = [timed(step) for _ in range(2)]
    elapsed = stopwatch()
    finish = save(next(counter))
    blocked, durable = elapsed(), []
    watcher = threading.Thread(target=lambda: (finish(), durable.append(elapsed())))
    watcher.start()
    during = [timed(step)]
    while watcher.is_alive():
        during.append(timed(step))
    written = disk.size_of(place)
    for path in place.iterdir():
        if path.name[0].isdigit() or path.name.startswith("step-"):
            shutil.move(path, directory)
    usual += [timed(step)]
    lost = blocked + sum(during) - len(during) * median(usual)
    found = {"lost": lost, "blocked": blocked, "written": written / 1e6}
    return {
        (measure, label): value
        for measure, value in (found | ({} if NO_SYNC in label else {"durable": durable[0]})).items()
    }


def first_save(state, step, directory):
    """As in a script: the Checkpointer is made, training runs for a few steps, and then comes a save."""
    back_free_memory(workload.held_bytes(state))
    elapsed = stopwatch()
    with peers.torchkeep(state, directory) as save:
        opening = elapsed()
        for _ in range(3):
            step()
        return {("blocked", FIRST): opening + timed(partial(save, 1))}


def run(setup):
    warnings.simplefilter("ignore")
    state = workload.trained(setup.size)
    step = partial(workload.train_step, state)
    step()
    with ExitStack() as stack:
        stack.enter_context(peers.group_of_one())
        contenders = [partial(first_save, state, step)]
        for number, (label, saver) in enumerate(peers.SAVERS.items()):
            place = setup.directory / f"saver-{number}"
            place.mkdir()
            save, counter = stack.enter_context(saver(state, place)), iter(range(1, 1 << 30))
            if any(word in label for word in peers.KEEP_BUFFERS):
                save(next(counter))()
                for path in place.iterdir():
                    if path.is_dir():
                        shutil.rmtree(path)
            contenders.append(partial(while_training, state, step, label, save, place, counter))
        samples = interleave(setup, contenders)

    lost, blocked, durable = samples["lost"], samples["blocked"], samples["durable"]
    rivals = [label for label in durable if label not in (OURS, OVERLAP, FLOOR)]
    best = min(rivals, key=lambda label: median(lost[label]))
    return [
        Table(
            "Training time lost",
            "ms",
            lost,
            [
                Target(f"Lost: best peer that syncs ({best}) / torchkeep", ratio(lost, best, OURS), at_least=3),
                Target("Lost: torchkeep / floor", ratio(lost, OURS, FLOOR), at_most=1.1),
                Target("Lost: with overlap / without", ratio(lost, OVERLAP, OURS), at_most=1),
            ],
        ),
        Table(
            "Time blocked",
            "ms",
            blocked,
            [
                Target("Blocked: torchkeep / copy", ratio(blocked, OURS, FLOOR), at_most=1.15),
                Target("Blocked: first save / copy", ratio(blocked, FIRST, FLOOR), at_most=2),
                Target("Blocked: copy / with overlap", ratio(blocked, FLOOR, OVERLAP), at_least=10),
            ],
        ),
        Table(
            "Time until durable",
            "ms",
            durable,
            [Target("Durable: torchkeep / floor", ratio(durable, OURS, FLOOR), at_most=1.1)],
        ),
        Table("Bytes written", "MB", samples["written"], []),
    ]
