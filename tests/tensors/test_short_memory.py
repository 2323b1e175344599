"""A state too big to copy is streamed, and so is durable when `save` returns."""

import pytest
import torch

import torchkeep as tk
from torchkeep.tensors import memory_budget
from torchkeep.tensors.snapshot import SnapshotBuffer

V1 = ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
V2 = ("0::/job/step", "", "memory.max", "memory.current", "inactive_file")


@pytest.mark.parametrize("version", [V1, V2])
@pytest.mark.parametrize(("cache", "streams"), [(0, True), (50 << 20, False)])
def test_the_limit_of_a_parent_cgroup_counts_less_its_file_cache(tmp_path, run, monkeypatch, version, cache, streams):
    membership, mount, limit, usage, statistic = version
    job = tmp_path / "cgroup" / mount / "job"
    (job / "step").mkdir(parents=True)
    (job / "step" / limit).write_text("max\n")
    (job / limit).write_text(f"{100 << 20}\n")
    (job / usage).write_text(f"{99 << 20}\n")
    (job / "memory.stat").write_text(f"{statistic} {cache}\n")
    (tmp_path / "membership").write_text(membership + "\n")
    monkeypatch.setattr(memory_budget, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory_budget, "_MEMBERSHIP", tmp_path / "membership")
    copies = []
    take = SnapshotBuffer.take

    def recording_take(*arguments):
        was_copied = take(*arguments)
        copies.append(was_copied)
        return was_copied

    monkeypatch.setattr(SnapshotBuffer, "take", recording_take)

    weights = torch.randn(1 << 20)
    with tk.Checkpointer(run, {"weights": weights}) as ckpt:
        ckpt.save(1)
        assert copies == [not streams]
    assert torch.equal(tk.read(run)["weights"], weights)
