"""A simulation of many ranks: every rank runs the real code of a save, with no tensor data and no network.

The data files have their headers and their sizes, and holes for the rest. Times are CPU time, taken once.
"""

import gc
import os
import random
import shutil
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import nn

from benchmarks import workload
from benchmarks.groups.memory import watch_peak
from benchmarks.measure import in_new_process
from benchmarks.report import Table, Target
from benchmarks.simulated_ranks import Network
from torchkeep.catalog import commit
from torchkeep.catalog.lineage import Lineage
from torchkeep.catalog.listing import StoredCheckpoint
from torchkeep.checkpoint.opening import saved_entry
from torchkeep.checkpoint.restoring import RNG
from torchkeep.checkpoint.writing import RankContents
from torchkeep.distributed.sharing import Sharing
from torchkeep.manifest import filenames
from torchkeep.manifest.hashing import DIGITS
from torchkeep.manifest.index import BLOCK
from torchkeep.manifest.manifest import read_manifest
from torchkeep.state.capture import capture
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.storage.locate import store_at
from torchkeep.tensors.boxes import Box
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import children

MB = 1e6
FILES, MANIFEST = ("files", "count"), ("manifest", "kB")
INDEXES, RANK_INDEXES = ("the entries' indexes", "MB"), ("the ranks' own indexes, together", "MB")
PLANNING, PLAN_BYTES = ("planning on rank 0, first save only", "ms"), ("plan, bytes through rank 0", "MB")
WORK, SAVE_BYTES = ("work on rank 0, each save", "ms"), ("each save, bytes through rank 0", "MB")
OPENING, OPENING_MEMORY = ("indexes at a resume, each rank", "ms"), ("memory for those indexes", "MB")
OPENED = ("data files that a rank opens at a resume", "count")
AT_MOST = {WORK: 1000, SAVE_BYTES: 5, PLANNING: 2000, OPENING: 500, OPENING_MEMORY: 100}
"""The targets, which are for the first of the jobs."""


@dataclass(frozen=True)
class Model:
    vocabulary: int
    width: int
    key_width: int
    hidden: int
    depth: int


@dataclass(frozen=True)
class Job:
    label: str
    model: Model
    ranks: int
    shards: int
    """Into how many parts each tensor is cut. The other ranks are replicas."""


LLAMA_70B = Model(vocabulary=128256, width=8192, key_width=1024, hidden=28672, depth=80)
# Two layers have all the shapes, and so show the part of a cost that grows with the ranks alone.
TWO_LAYERS = replace(LLAMA_70B, depth=2)
JOBS = [
    Job("FSDP2, 1,024 ranks", LLAMA_70B, 1024, 1024),
    Job("FSDP2, 1,024 ranks, two layers", TWO_LAYERS, 1024, 1024),
    Job("FSDP2, 16,384 ranks, two layers", TWO_LAYERS, 16384, 16384),
    Job("HSDP, 8 replicas of 128 ranks", LLAMA_70B, 1024, 128),
    Job("DDP, 1,024 ranks", LLAMA_70B, 1024, 1),
]
TINY = Model(vocabulary=1000, width=64, key_width=16, hidden=224, depth=2)
TINY_JOBS = [Job("FSDP2, 32 ranks", TINY, 32, 32), Job("HSDP, 8 ranks", TINY, 8, 4), Job("DDP, 4 ranks", TINY, 4, 1)]


def hollow(*shape):
    """A tensor of any shape that holds one number."""
    return torch.zeros(()).expand(shape)


def llama(sizes):
    def layer(*shape):
        return nn.ParameterDict({"weight": nn.Parameter(hollow(*shape))})

    def block():
        attention = {"q_proj": width, "k_proj": sizes.key_width, "v_proj": sizes.key_width, "o_proj": width}
        mlp = {"gate_proj": (hidden, width), "up_proj": (hidden, width), "down_proj": (width, hidden)}
        return nn.ModuleDict(
            {
                "self_attn": nn.ModuleDict({name: layer(rows, width) for name, rows in attention.items()}),
                "mlp": nn.ModuleDict({name: layer(*shape) for name, shape in mlp.items()}),
                "input_layernorm": layer(width),
                "post_attention_layernorm": layer(width),
            }
        )

    width, hidden = sizes.width, sizes.hidden
    model = nn.ModuleDict(
        {
            "embed_tokens": layer(sizes.vocabulary, width),
            "layers": nn.ModuleList(block() for _ in range(sizes.depth)),
            "norm": layer(width),
            "lm_head": layer(sizes.vocabulary, width),
        }
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        moments = {"exp_avg": hollow(*weight.shape), "exp_avg_sq": hollow(*weight.shape)}
        optimizer.state[weight] = {"step": torch.ones(()), **moments}
    return {"model": model, "optimizer": optimizer}


def box_of(shape, rank, job):
    """What FSDP2 leaves on one rank: its rows of every tensor, and the optimizer's step counts whole."""
    if not shape:
        return Box.whole(shape)
    rows, rest = shape[0], shape[1:]
    each = -(-rows // job.shards)
    first = min(rank % job.shards * each, rows)
    return Box((first, *[0] * len(rest)), (min(each, rows - first), *rest))


def held_by(rank, entry, job):
    if job.shards == 1:
        return entry
    boxes = {shape: box_of(shape, rank, job) for shape in {spec.shape for spec in entry.specs}}
    places = {shape: (shape, box.offset) for shape, box in boxes.items()}
    specs = [spec._replace(shape=boxes[spec.shape].shape) for spec in entry.specs]
    return replace(entry, specs=specs, shards={spec.name: places[spec.shape] for spec in entry.specs if spec.shape})


class HollowContents(RankContents):
    def _write_data(self, store, folder):
        for file in self.files:
            path = store.location(folder) / file.layout.name
            path.write_bytes(file.layout.header)
            os.truncate(path, file.layout.size)
            file.hashes = {slot.spec.name: "0" * DIGITS * -(-slot.size // BLOCK) for slot in file.layout.slots}


def save(job, directory):
    """Rank 0's costs include those of its own share, which every rank has."""
    gc.disable()  # A collection would go through the objects of all the ranks, in the turn of one.
    torch.set_num_threads(1)
    number = torch.zeros(())  # The specs have the shapes. Tensors are needed only to compare the replicas.
    whole = capture(llama(job.model))
    whole = {name: replace(entry, tensors=dict.fromkeys(entry.tensors, number)) for name, entry in whole.items()}
    network, store = Network(job.ranks), store_at(directory)
    commit.make_room(store)

    def save_as(communicator):
        random.seed(communicator.rank)
        captured = {name: held_by(communicator.rank, entry, job) for name, entry in whole.items()}
        captured |= capture({RNG: GlobalGenerators()}, per_rank=[RNG])
        sharing = Sharing(communicator)
        costs = [network.cost_so_far(communicator.rank)]
        sharing.share_of(captured)
        costs.append(network.cost_so_far(communicator.rank))
        contents = HollowContents(sharing.share_of(captured), {}, communicator)
        manifest = contents.write(store, "", Lineage().next_manifest(step=1))
        communicator.ask_rank_0("committing", lambda: commit.commit(store, "", manifest))
        return [*costs, network.cost_so_far(communicator.rank)]

    (start, _), (planned, plan_bytes), (saved, all_bytes) = network.run(save_as)[0]
    manifest = read_manifest(store, "")
    indexes = sum(entry.files[entry.index] for entry in manifest.entries.values())
    all_indexes = sum(size for name, size in manifest.files.items() if name.endswith(filenames.INDEX))
    return {
        FILES: len(manifest.files) + 1,
        MANIFEST: len(manifest.to_bytes()) / 1e3,
        INDEXES: indexes / MB,
        RANK_INDEXES: (all_indexes - indexes) / MB,
        PLANNING: (planned - start) * 1000,
        PLAN_BYTES: plan_bytes / MB,
        WORK: (saved - planned) * 1000,
        SAVE_BYTES: (all_bytes - plan_bytes) / MB,
    }


def tensors_in(node):
    if isinstance(node, LazyTensor):
        yield node
    for inner in children(node).values():
        yield from tensors_in(inner)


def resume(job, directory, rank=1):
    """What a rank does before it reads its share of the data: find every chunk that it needs, and open its file."""
    rise = watch_peak() if sys.platform == "linux" else None
    start, store = time.process_time(), store_at(directory)
    checkpoint = StoredCheckpoint(store, "", read_manifest(store, ""))
    trees = {name: saved_entry(checkpoint, name, rank) for name in checkpoint.manifest.entries}
    readers = set()
    for tensor in tensors_in([trees["model"], trees["optimizer"]]):
        readers.update(file.open().location for file, _ in tensor.chunks_in(box_of(tensor.shape, rank, job)))
    costs = {OPENING: (time.process_time() - start) * 1000, OPENED: len(readers)}
    return costs | ({OPENING_MEMORY: rise() / MB} if rise else {})


def simulate(job, directory):
    try:
        return in_new_process(save, job, directory) | in_new_process(resume, job, directory)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def run(setup):
    jobs = TINY_JOBS if setup.size == workload.TINY else JOBS
    samples = defaultdict(dict)
    for job in jobs:
        print(f"  {job.label}", file=sys.stderr)
        for measure, value in simulate(job, setup.directory / "simulated").items():
            samples[measure][job.label] = [value]

    tables, first = [], jobs[0].label
    for measure, by_label in samples.items():
        (title, unit), targets = measure, []
        if measure in AT_MOST:
            (value,) = by_label[first]
            targets.append(Target(f"Simulated {first}: {title}", value, at_most=AT_MOST[measure], unit=unit))
        tables.append(Table(f"Simulated: {title}", unit, by_label, targets))
    return tables
