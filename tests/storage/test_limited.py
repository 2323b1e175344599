"""File systems that lack something: mounted buckets, some network and FUSE mounts."""

import errno
import fcntl
import os
import stat

import pytest
import torch

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import steps_in

DIRECT = getattr(os, "O_DIRECT", 0)


def always(*_):
    return True


CALLS = {
    "rename": [(os, "rename", always), (os, "replace", always)],
    "hard link": [(os, "link", always), (os, "symlink", always)],
    "lock": [(fcntl, "lockf", always), (fcntl, "flock", always)],
    "directory sync": [(os, "fsync", lambda file: stat.S_ISDIR(os.fstat(file).st_mode))],
    "direct I/O": [
        (fcntl, "fcntl", lambda _, command, flags=0: command == fcntl.F_SETFL and flags & DIRECT),
        (os, "open", lambda _, flags, *mode: flags & DIRECT),
    ],
    "file write": [(os, "write", lambda file, _: stat.S_ISREG(os.fstat(file).st_mode))],
    "direct write": [(os, "write", lambda file, _: fcntl.fcntl(file, fcntl.F_GETFL) & DIRECT)],
}
CASES = [
    *({"rename": code} for code in ("ENOSYS", "ENOTSUP", "EPERM", "EXDEV")),
    *({"lock": code} for code in ("ENOSYS", "ENOLCK")),
    *({"directory sync": code} for code in ("EINVAL", "ENOTSUP")),
    *([{"direct I/O": "EINVAL"}, {"direct write": "EINVAL"}] if DIRECT else []),
    {"rename": "ENOSYS", "hard link": "EPERM", "lock": "ENOLCK", "directory sync": "EINVAL", "direct I/O": "EINVAL"},
]


def take_away(feature, code, refused):
    def refusing(function, applies):
        def call(*args, **kwargs):
            if applies(*args):
                refused.add(feature)
                raise OSError(code, os.strerror(code))
            return function(*args, **kwargs)

        return call

    for module, name, applies in CALLS[feature]:
        setattr(module, name, refusing(getattr(module, name), applies))


def weights_at(step):
    return torch.arange(600_001.0) + step  # large enough for direct I/O, and not a whole number of blocks


def live_without(folder, lacks):
    refused = set()
    for feature, code in lacks.items():
        take_away(feature, getattr(errno, code), refused)
    state = {"weights": weights_at(0), "notes": {}}
    keep = [tk.Last(1), tk.Every(2, entries=["weights"])]
    for steps in ([1, 2], [3, 3]):
        with tk.Checkpointer(folder / "run", state, keep=keep, mirror=folder / "mirror", timeout=30) as ckpt:
            assert ckpt.resume().step == steps[0] - 1
            for step in steps:
                state["weights"].copy_(weights_at(step))
                ckpt.save(step, metrics={"loss": 1 / step})
    tk.sync(folder / "run", folder / "copy")
    tk.save(folder / "single", {"weights": weights_at(3)})
    return refused


@pytest.mark.parametrize("lacks", CASES, ids=lambda lacks: ", ".join(map(" ".join, lacks.items())))
def test_saving_replacing_thinning_and_copying_work_without(tmp_path, lacks):
    refused = in_new_process(live_without, tmp_path, lacks)
    assert refused >= lacks.keys() - {"hard link", *([] if DIRECT else ["direct I/O"])}
    for place in ("run", "mirror", "copy"):
        assert steps_in(tmp_path / place) == [2, 3]
        for info in tk.checkpoints(tmp_path / place):
            assert torch.equal(tk.read(info.path)["weights"], weights_at(info.step))
    assert torch.equal(tk.read(tmp_path / "single")["weights"], weights_at(3))
    logs = [(tmp_path / place / "metrics.jsonl").read_text() for place in ("run", "mirror", "copy")]
    assert logs[0].count("\n") == 4
    assert logs[0] == logs[1] == logs[2]
    assert list(tmp_path.rglob("*.tmp")) == []


def convert_without_rename(folder):
    tk.save(folder / "source", torch.nn.Linear(2, 2))
    for feature in ("rename", "hard link"):
        take_away(feature, errno.ENOSYS, set())
    tk.convert(folder / "source", folder / "first.pt")
    with pytest.raises(tk.UsageError, match="without rename"):
        tk.convert(folder / "source", folder / "first.pt", force=True)
    take_away("file write", errno.ENOSPC, set())
    with pytest.raises(tk.StorageError, match="space"):
        tk.convert(folder / "source", folder / "second.pt")


def test_without_rename_a_converted_file_is_still_whole_or_absent(tmp_path):
    in_new_process(convert_without_rename, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first.pt", "source"]
    assert tk.read(tmp_path / "first.pt").keys() == {"weight", "bias"}
