"""A save to an S3 server on loopback until it is durable, and a resume from it in a process that has just started."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import obstore
import torch

from benchmarks import disk, workload
from benchmarks.measure import back_free_memory, in_new_process, interleave, stopwatch
from benchmarks.report import Table, Target, ratio
from tests.s3 import serving
from torchkeep import Checkpointer, checkpoints

OURS = "torchkeep"
TORCH = "torch through fsspec"
FLOOR = "floor: the same bytes through obstore"
RANGE = 64 << 20


def save_with_torchkeep(state, url, options):
    with Checkpointer(url, state, storage_options=options) as ckpt:
        ckpt.save(1)


def resume_with_torchkeep(state, url, options):
    with Checkpointer(url, state, storage_options=options) as ckpt:
        ckpt.resume()


def save_with_torch(state, url, options):
    with fsspec.open(f"{url}/state.pt", "wb", **options) as file:
        torch.save(workload.state_dicts(state), file)


def resume_with_torch(state, url, options):
    with fsspec.open(f"{url}/state.pt", "rb", **options) as file:
        for name, saved in torch.load(file, weights_only=True).items():
            state[name].load_state_dict(saved)


def raw_store(url, options):
    return obstore.store.S3Store.from_url(
        url,
        endpoint=options["endpoint_url"],
        access_key_id=options["key"],
        secret_access_key=options["secret"],
        client_options={"allow_http": True},
    )


def save_raw(state, url, options):
    """One object for each tensor, straight from its memory, several at a time."""
    store, arrays = raw_store(url, options), [tensor.reshape(-1).numpy() for tensor in workload.tensors(state)]

    def put(number):
        store.put(str(number), memoryview(arrays[number]).cast("B"), chunk_size=16 << 20)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, range(len(arrays))))


def resume_raw(state, url, options):
    """Stream a checkpoint's files into new memory, in long ranges. It restores nothing."""
    store = raw_store(url, options)
    sizes = {file["path"]: file["size"] for file in store.list().collect() if file["size"]}
    memory = {path: memoryview(disk.aligned_buffer(size)) for path, size in sizes.items()}

    def download(path, start):
        answer = store.get(path, options={"range": (start, min(start + RANGE, sizes[path]))})
        for piece in answer.stream(min_chunk_size=1 << 20):
            memory[path][start : start + len(piece)] = piece
            start += len(piece)

    ranges = [(path, start) for path, size in sizes.items() for start in range(0, size, RANGE)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(download, *zip(*ranges, strict=True)))
    return memory


def time_one(size, build, action, url, options):
    state = build(size)
    # Both contenders have imported the client and connected.
    checkpoints(url, storage_options=options)
    fsspec.filesystem("s3", **options).exists(url)
    back_free_memory(4 * sum(parameter.nbytes for parameter in state["model"].parameters()))
    elapsed = stopwatch()
    _kept = action(state, url, options)
    return elapsed(), workload.digest(state)


def run(setup):
    def contender(label, save, resume, directory):
        # A bucket of its own, because only deleting a bucket gives the server its disk space back.
        bucket = f"bench-{secrets.token_hex(4)}"
        system = fsspec.filesystem("s3", **server.options)
        system.mkdir(bucket)
        system.pipe_file(f"{bucket}/first", bytes(1 << 20))
        place = f"s3://{bucket}/run", server.options
        saving, saved = in_new_process(time_one, setup.size, workload.trained, save, *place)
        if label == FLOOR:  # a few large objects download faster than one for each tensor
            place = f"s3://{bucket}/large", server.options
            in_new_process(time_one, setup.size, workload.trained, save_with_torchkeep, *place)
        setup.settle()
        resuming, restored = in_new_process(time_one, setup.size, workload.fresh, resume, *place)
        system.rm(bucket, recursive=True)
        if restored != saved and label != FLOOR:
            raise RuntimeError(f"{label} did not restore the state that was saved.")
        return {("Save to", label): saving, ("Resume from", label): resuming}

    contenders = [
        partial(contender, OURS, save_with_torchkeep, resume_with_torchkeep),
        partial(contender, TORCH, save_with_torch, resume_with_torch),
        partial(contender, FLOOR, save_raw, resume_raw),
    ]
    with serving(setup.directory) as server:
        measures = interleave(setup, contenders)
    return [
        Table(
            f"{measure} S3 ({server.name} on loopback)",
            "ms",
            samples,
            [
                Target(f"{measure} S3: torch / torchkeep", ratio(samples, TORCH, OURS), at_least=1),
                Target(f"{measure} S3: torchkeep / floor", ratio(samples, OURS, FLOOR), at_most=1.2),
            ],
        )
        for measure, samples in measures.items()
    ]
