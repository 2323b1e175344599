"""A simulation of many ranks: the real code for plans, indexes and manifests, with no tensor data and no network.

One process makes each rank's messages in turn and then does rank 0's work on them. Times are CPU time, taken once.
"""

import json
import random
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from types import SimpleNamespace

import torch
from torch import nn

from benchmarks import workload
from benchmarks.groups.memory import watch_peak
from benchmarks.measure import in_new_process
from benchmarks.report import Table, Target, ratio
from torchkeep.catalog.lineage import Lineage
from torchkeep.catalog.listing import StoredCheckpoint
from torchkeep.checkpoint.opening import saved_entry
from torchkeep.checkpoint.restoring import RNG
from torchkeep.checkpoint.writing import RankContents, write_indexes
from torchkeep.distributed import sharing
from torchkeep.distributed.communicator import encode_message
from torchkeep.distributed.sharing import hash_of_keys, key_of, without_tensors
from torchkeep.manifest import filenames
from torchkeep.manifest.hashing import DIGITS, digest
from torchkeep.manifest.index import BLOCK
from torchkeep.manifest.manifest import read_manifest
from torchkeep.state.capture import capture
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.storage.locate import store_at

MB = 1e6
SHARDS, FILES = ("tensors and shards stored", "count"), ("files", "count")
MANIFEST, INDEXES = ("manifest", "kB"), ("indexes", "MB")
PLANNING, PLAN_BYTES = ("planning on rank 0, first save only", "ms"), ("plan, bytes through rank 0", "MB")
MERGING, SAVE_BYTES = ("merging on rank 0, each save", "ms"), ("each save, bytes through rank 0", "MB")
PARSING, PARSING_MEMORY = ("parsing the indexes, each rank", "ms"), ("memory to parse the indexes", "MB")
# Numbers get more digits, and a larger heap is slower. Quadratic growth would show as the ratio of the rank counts.
MOST_GROWTH = {MANIFEST: 1.1, INDEXES: 1.1, PLAN_BYTES: 1.1, SAVE_BYTES: 1.1, PLANNING: 1.5, MERGING: 1.5}


@dataclass(frozen=True)
class Cluster:
    ranks: tuple[int, int]
    vocabulary: int
    width: int
    key_width: int
    hidden: int
    depth: int


LLAMA_70B = Cluster((256, 1024), vocabulary=128256, width=8192, key_width=1024, hidden=28672, depth=80)
TINY = Cluster((4, 16), vocabulary=1000, width=64, key_width=16, hidden=224, depth=2)


def hollow(*shape):
    """A tensor of any shape that holds one number."""
    return torch.zeros(()).expand(shape)


def llama(cluster):
    def layer(*shape):
        return nn.ParameterDict({"weight": nn.Parameter(hollow(*shape))})

    def block():
        attention = {"q_proj": width, "k_proj": cluster.key_width, "v_proj": cluster.key_width, "o_proj": width}
        mlp = {"gate_proj": (hidden, width), "up_proj": (hidden, width), "down_proj": (width, hidden)}
        return nn.ModuleDict(
            {
                "self_attn": nn.ModuleDict({name: layer(rows, width) for name, rows in attention.items()}),
                "mlp": nn.ModuleDict({name: layer(*shape) for name, shape in mlp.items()}),
                "input_layernorm": layer(width),
                "post_attention_layernorm": layer(width),
            }
        )

    width, hidden = cluster.width, cluster.hidden
    model = nn.ModuleDict(
        {
            "embed_tokens": layer(cluster.vocabulary, width),
            "layers": nn.ModuleList(block() for _ in range(cluster.depth)),
            "norm": layer(width),
            "lm_head": layer(cluster.vocabulary, width),
        }
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        moments = {"exp_avg": hollow(*weight.shape), "exp_avg_sq": hollow(*weight.shape)}
        optimizer.state[weight] = {"step": torch.ones(()), **moments}
    return {"model": model, "optimizer": optimizer}


def shard(entry, rank, ranks):
    """What FSDP2 leaves on one rank: its rows of every tensor, and the optimizer's step counts whole."""
    specs, shards = [], {}
    for spec in entry.specs:
        if spec.shape:
            rows, rest = spec.shape[0], spec.shape[1:]
            each = -(-rows // ranks)
            first = min(rank * each, rows)
            shards[spec.name] = spec.shape, (first, *[0] * len(rest))
            spec = spec._replace(shape=(min(each, rows - first), *rest))
        specs.append(spec)
    return replace(entry, specs=specs, shards=shards)


class RankZero:
    """Counts the messages that `Communicator` would carry to and from rank 0, and the time that it spends on them."""

    def __init__(self):
        self.bytes = self.milliseconds = 0

    @contextmanager
    def working(self):
        start = time.process_time()
        yield
        self.milliseconds += (time.process_time() - start) * 1000

    def gather(self, messages):
        self.bytes += sum(map(len, messages))
        with self.working():
            return [json.loads(message) for message in messages]

    def broadcast(self, value):
        """Counted once: the ranks pass it on."""
        with self.working():
            self.bytes += len(encode_message(value))

    def distinct(self, name, messages):
        holders = defaultdict(list)
        for rank, message in enumerate(messages):
            holders[message].append(rank)
        self.gather([encode_message({name: digest(message)}) for message, ranks in holders.items() for _ in ranks])
        self.broadcast({name: [ranks[0] for ranks in holders.values()]})
        return list(zip(holders.values(), self.gather(list(holders)), strict=True))


def message(value):
    return bytes(encode_message(value))


def plan(held_by, ranks, sharded):
    """For each rank, the tensors that it leaves to others; the number of slots; and the cost."""

    def keys_of(rank):
        return message([key_of(name, entry, spec) for name, entry in held_by(rank).items() for spec in entry.specs])

    rank_0 = RankZero()
    structures = rank_0.distinct("keys", map(keys_of, range(ranks)) if sharded else [keys_of(0)] * ranks)
    with rank_0.working():
        slots, plans = sharing.assign_writers(structures)
        by_keys = {hash_of_keys(keys): own for (_, keys), own in zip(structures, plans, strict=True) if own}
    rank_0.broadcast((slots, by_keys))
    others = {}
    for (holders, keys), own in zip(structures, plans, strict=True):
        writers = [(tuple(keys[at][:2]), writer) for at, _, writer in own]
        others |= {rank: {key for key, writer in writers if writer != rank} for rank in holders}
    return others, slots, {PLANNING: rank_0.milliseconds, PLAN_BYTES: rank_0.bytes / MB}


def report_of(captured, rank, ranks):
    """What a rank tells rank 0 of the files that it would have written, with hashes of the right length."""
    contents = RankContents(captured, {}, SimpleNamespace(rank=rank, size=ranks))
    for file in contents.files:
        file.hashes = {slot.spec.name: "0" * DIGITS * -(-slot.size // BLOCK) for slot in file.layout.slots}
    return message({"files": contents.files_written(), "per_rank": [RNG], "finite": True})


def save(cluster, ranks, sharded, directory):
    whole = capture(llama(cluster))

    def held_by(rank):
        return {name: shard(entry, rank, ranks) for name, entry in whole.items()} if sharded else whole

    others, slots, costs = plan(held_by, ranks, sharded)
    reports, generators = [], []
    for rank in range(ranks):
        random.seed(rank)
        share = {name: without_tensors(entry, name, others[rank]) for name, entry in held_by(rank).items()}
        share |= capture({RNG: GlobalGenerators()}, per_rank=[RNG])
        generators.append(message(share[RNG].value))
        reports.append(report_of(share, rank, ranks))

    rank_0, store = RankZero(), store_at(directory)
    store.make_folder()
    rank_0.bytes += 2 * slots * torch.int64.itemsize  # The fingerprints by which replicas are compared.
    values = {name: rank_0.distinct(name, [message(entry.value)] * ranks) for name, entry in whole.items()}
    values[RNG] = rank_0.distinct(RNG, generators)
    reports = rank_0.gather(reports)
    with rank_0.working():
        entries = write_indexes(store, "", values, reports)
        manifest = Lineage().next_manifest(step=1, entries=entries, world_size=ranks)
        store.publish(filenames.MANIFEST, manifest.to_bytes())

    held = [tensor for report in reports for name in whole for file in report["files"][name] for tensor in file[2]]
    if sum(prod(extent) for *_, extent, _ in held) != sum(prod(s.shape) for e in whole.values() for s in e.specs):
        raise RuntimeError("The simulated ranks did not store every value exactly once.")
    return {
        SHARDS: len(held),
        FILES: len(manifest.files) + 1,
        MANIFEST: len(manifest.to_bytes()) / 1e3,
        INDEXES: sum(entry.files[entry.index] for entry in entries.values()) / MB,
        **costs,
        MERGING: rank_0.milliseconds,
        SAVE_BYTES: rank_0.bytes / MB,
    }


def parse(directory):
    """What every rank of a resume does before it reads its share of the data."""
    rise = watch_peak() if sys.platform == "linux" else None
    start, store = time.process_time(), store_at(directory)
    found = StoredCheckpoint(store, "", read_manifest(store, ""))
    trees = [saved_entry(found, name, rank=1) for name in found.manifest.entries]
    costs = {PARSING: (time.process_time() - start) * 1000}
    del trees  # A resume holds them all at once.
    return costs | ({PARSING_MEMORY: rise() / MB} if rise else {})


def run(setup):
    cluster = TINY if setup.size == workload.TINY else LLAMA_70B
    samples = defaultdict(dict)
    for layout, sharded in (("FSDP2", True), ("DDP", False)):
        for ranks in cluster.ranks:
            label, directory = f"{layout}, {ranks} ranks", setup.directory / f"{layout}-{ranks}"
            print(f"  {label}", file=sys.stderr)
            costs = in_new_process(save, cluster, ranks, sharded, directory) | in_new_process(parse, directory)
            for measure, value in costs.items():
                samples[measure][label] = [value]

    def growth(measure, layout):
        """A DDP rank's shard is its share of the writing, so in both layouts shards grow as ranks do."""
        few, many = cluster.ranks
        grew = ratio(samples[measure], f"{layout}, {many} ranks", f"{layout}, {few} ranks") / (many / few)
        return Target(f"Simulated {layout}, growth / that of ranks: {measure[0]}", grew, at_most=MOST_GROWTH[measure])

    return [
        Table(
            f"Simulated: {measure[0]}",
            measure[1],
            by_label,
            [growth(measure, layout) for layout in ("FSDP2", "DDP") if measure in MOST_GROWTH],
        )
        for measure, by_label in samples.items()
    ]
