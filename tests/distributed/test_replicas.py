"""Runs on each machine's own disk. A machine is imitated by giving its ranks a directory of their own."""

import os
import shutil
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.ranks import on_ranks
from tests.runs import collected_warnings, flip_bit, steps_in
from tests.sameness import assert_same

pytestmark = pytest.mark.slow


def build(layout="fsdp2"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 300), nn.Dropout(0.2), nn.Linear(300, 400), nn.Linear(400, 1))
    if layout == "ddp":
        model = DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    torch.manual_seed(1 + dist.get_rank())
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def train_step(state):
    state["model"](torch.randn(4, 5)).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def values(state):
    """The whole of each tensor, and this rank's random state."""
    moments = [value for entry in state["optimizer"].state.values() for _, value in sorted(entry.items())]
    tensors = [*state["model"].state_dict().values(), *moments, torch.get_rng_state()]
    return [(each.full_tensor() if hasattr(each, "full_tensor") else each).detach().clone() for each in tensors]


def job(root, disks="abc", steps=(), source=None, layout="fsdp2", scores=None, **options):
    """Resume with each rank on its letter's disk, and save. Returns the step resumed, the values and the warnings."""
    state = build(layout)
    with (
        collected_warnings() as messages,
        tk.Checkpointer(root / disks[dist.get_rank()], state, **{"replicas": 1, **options}) as ckpt,
    ):
        resumed = ckpt.resume(source).step
        seen = {resumed: values(state)}
        for step in steps:
            train_step(state)
            ckpt.save(step, metrics={"loss": scores[step]} if scores else None)
            seen[step] = values(state)
    dist.barrier()
    return resumed, seen, messages


def assert_resumes(root, step, saved, *arguments, **options):
    resumed, seen, messages = job(root, *arguments, **options)
    assert (resumed, messages) == (step, []), (resumed, messages)
    assert_same(seen[step], saved[step])


def on_rank_0(action, *arguments):
    """Do something to the disks, while no rank is using them."""
    dist.barrier()
    if dist.get_rank() == 0:
        action(*arguments)
    dist.barrier()


def holders(root, step):
    """For each file of a step, the disks that have it."""
    found = {}
    for path in root.glob(f"?/step-{step:08d}-*/[a-z]*"):
        found.setdefault(path.name, set()).add(path.parent.parent.name)
    return {name: "".join(sorted(disks)) for name, disks in found.items()}


def copies_of_ranks(root, step):
    return {len(disks) for name, disks in holders(root, step).items() if ".rank" in name}


def lose_each_disk_in_turn(root, layout):
    _, saved, _ = job(root, steps=[1, 2], layout=layout)
    for disk in "abc":
        on_rank_0(shutil.rmtree, root / disk)
        assert_resumes(root, 2, saved, layout=layout)
        assert copies_of_ranks(root, 1) == copies_of_ranks(root, 2) == {2}
    assert_resumes(root, 2, saved, "cab", layout=layout)
    assert_resumes(root, 2, saved, "dca", layout=layout)
    assert_resumes(root, 1, saved, "ecd", source=1, layout=layout)


@pytest.mark.parametrize("layout", ["fsdp2", "ddp"])
def test_a_resume_is_exact_after_any_disk_is_lost_and_with_other_ranks(tmp_path, layout):
    on_ranks(3, lose_each_disk_in_turn, tmp_path, layout)


def test_each_file_is_on_its_own_machine_and_the_next_and_retention_applies_to_all(tmp_path):
    keep = [tk.Last(1), tk.Best("loss", mode="min", entries=["model"])]
    scores = {1: 3.0, 2: 1.0, 3: 2.0, 4: 4.0}
    (_, saved, _), *_ = on_ranks(4, job, tmp_path, "abbc", scores, scores=scores, keep=keep)
    files = holders(tmp_path, 4)
    assert [files[f"model.rank{rank}.safetensors"] for rank in range(4)] == ["ab", "bc", "bc", "ac"]
    assert files["manifest.json"] == files["model.index.json"] == "abc"
    assert not any(name.startswith("optimizer") for name in holders(tmp_path, 2))
    for disk in "abc":
        assert steps_in(tmp_path / disk) == [2, 4]
        assert {path.name[:4] for path in (tmp_path / disk).iterdir()} == {".loc", "metr", "step"}
        assert len(list((tmp_path / disk).glob("step-*"))) == 2
        for folder in (tmp_path / disk).glob("step-00000002-*"):
            shutil.copytree(folder, tmp_path / "joined", dirs_exist_ok=True)
    assert_same(list(tk.read(tmp_path / "joined")["model"].values()), saved[2][:6])


def damage_each_file_in_turn(root):
    _, saved, _ = job(root, steps=[1])

    def damage(disk, pattern):
        paths = list((root / disk).glob(f"step-*/{pattern}"))
        assert paths
        for path in paths:
            flip_bit(path, -3)

    for disk in "ab":
        for pattern in ["*.safetensors", "*.rank*.json", "model.index.json", "manifest.json", "[a-z]*"]:
            on_rank_0(damage, disk, pattern)
            assert_resumes(root, 1, saved)
    on_rank_0(shutil.rmtree, root / "c")
    assert_resumes(root, 1, saved)


def test_a_damaged_copy_gives_way_to_a_sound_one_and_is_replaced(tmp_path):
    on_ranks(3, damage_each_file_in_turn, tmp_path)


def lose_too_much(root):
    options = {"mirror": root / "mirror"}
    _, saved, _ = job(root, steps=[1], **options)
    saved |= job(root, steps=[2, 3])[1]

    def lose(pattern):
        for path in root.glob(pattern):
            path.unlink()

    on_rank_0(lose, "?/step-00000003-*/model.rank1.safetensors")
    resumed, seen, (message,) = job(root)
    assert resumed == 2
    assert "no machine of this job has a sound copy of model.rank1.safetensors. Resuming from step 2" in message
    assert_same(seen[2], saved[2])

    on_rank_0(lambda: [shutil.rmtree(folder) for folder in root.glob("?/step-00000003-*")])
    on_rank_0(lose, "?/step-00000001-*/optimizer.rank2.*")  # only the mirror has them now
    assert_resumes(root, 1, saved, source=1, **options)
    assert copies_of_ranks(root, 1) == {2}
    on_rank_0(lambda: [shutil.rmtree(root / disk) for disk in "ab"])
    with pytest.raises(tk.DamagedError, match="No good checkpoint is left"):
        job(root)
    resumed, seen, _ = job(root, "xyz", **options)
    assert_same(seen[resumed], saved[resumed])
    assert not list(root.glob("[xyz]/step-*")), "a whole checkpoint may not fit on one machine"


def test_what_no_machine_has_comes_from_the_mirror_or_the_run_falls_back_with_a_warning(tmp_path):
    on_ranks(3, lose_too_much, tmp_path)


def two_replicas(root):
    _, saved, _ = job(root, "abcd", [1], replicas=2)
    assert_resumes(root, 1, saved, "xycd", replicas=2)
    assert_resumes(root, 1, saved, "xyzw", replicas=2)


def test_two_replicas_outlast_two_machines_at_once(tmp_path):
    on_ranks(4, two_replicas, tmp_path)


def test_another_number_of_machines_goes_on_as_another_world_size_does(tmp_path):
    (_, saved, _), *_ = on_ranks(3, job, tmp_path, steps=[1])
    for disks in ("cb", "bxcy"):
        for resumed, seen, (message,) in on_ranks(len(disks), job, tmp_path, disks):
            assert resumed == 1 and "The number of ranks was 3" in message
            assert_same(seen[1][:-1], saved[1][:-1])


def empty_a_disk_while_training(root):
    state, rank = build(), dist.get_rank()
    keep = [tk.Last(1), tk.Best("loss", mode="min", pending=2)]
    with tk.Checkpointer(root / "abc"[rank], state, replicas=1, keep=keep) as ckpt:
        ckpt.resume()
        for step in range(1, 6):
            train_step(state)
            ckpt.save(step)
            ckpt.wait()
            if step == 1:
                saved = {1: values(state)}
                on_rank_0(tk.report, root / "c", 1, {"loss": 0.5})
            if step in (2, 3, 4):
                on_rank_0(shutil.rmtree, root / "cab"[step - 2])
    dist.barrier()
    assert steps_in(root / "abc"[rank]) == [1, 4, 5]
    assert_resumes(root, 1, saved, "axc", source="best", keep=keep)


def test_a_disk_that_is_emptied_during_training_is_filled_at_the_next_save_and_reports_reach_all(tmp_path):
    on_ranks(3, empty_a_disk_while_training, tmp_path)


def go_back(root):
    _, saved, _ = job(root, steps=[1, 2, 3])
    on_rank_0(tk.rewind, root / "b", 2)
    assert_resumes(root, 2, saved)
    assert_resumes(root, 1, saved, source=tk.find(root / "abc"[dist.get_rank()], 1).path)
    job(root, "axc", [3])
    assert [len(list((root / disk).glob("step-*"))) for disk in "axc"] == [4, 4, 4]
    state = build()
    ckpt = tk.Checkpointer(root / "ynx"[dist.get_rank()], state, replicas=1)
    with ckpt, pytest.raises(tk.UsageError, match="x already holds checkpoints"):
        ckpt.save(1)


def test_a_rewind_on_one_machine_holds_for_all_and_no_run_starts_over_another(tmp_path):
    on_ranks(3, go_back, tmp_path)


def meet_another_run(root):
    _, saved, _ = job(root, "abc", [100], mirror=root / "mirror")
    job(root, "xyz", [1])
    with pytest.raises(tk.UsageError, match=r"another up to step 100 in .*/mirror"):
        job(root, "pqz", mirror=root / "mirror")
    with pytest.raises(
        tk.UsageError, match=r"one up to step 100 in .*/a on .*; another up to step 1 in .*/z on .*rank 2"
    ):
        job(root, "abz")
    assert_resumes(root, 100, saved, "abn")


def test_a_disk_that_holds_another_run_is_refused_and_spoils_no_other(tmp_path):
    on_ranks(3, meet_another_run, tmp_path)


def fill_a_disk(root):
    state, rank = build(), dist.get_rank()
    with tk.Checkpointer(root / "abc"[rank], state, replicas=1, keep=tk.Last(1)) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        create = os.open

        def refuse_copies(path, flags, *arguments):
            if rank == 2 and ".rank1." in str(path) and flags & os.O_CREAT:
                raise OSError(28, "No space left on device")
            return create(path, flags, *arguments)

        os.open = refuse_copies
        ckpt.save(2)
        with pytest.raises(tk.StorageError, match=r"On rank 2: Cannot write .*/c/step-00000002.*No space left"):
            ckpt.wait()
        os.open = create
        dist.barrier()
        assert [path.name[:13] for path in (root / "abc"[rank]).glob("step-*")] == ["step-00000001"]
        ckpt.save(3)


def test_a_checkpoint_is_not_committed_unless_every_copy_is_made(tmp_path):
    on_ranks(3, fill_a_disk, tmp_path)
    assert steps_in(tmp_path / "a") == [3]


def test_one_machines_disk_says_that_it_holds_a_part(tmp_path):
    on_ranks(3, job, tmp_path, steps=[1])
    disk = tmp_path / "b"
    assert "a part" in torchkeep("ls", disk).out
    listed = torchkeep("ls", disk, "--json").json
    assert [row["part"] for row in listed["checkpoints"]] == [True] and listed["damaged"] == []
    for command in (["verify", disk], ["inspect", disk], ["convert", disk, tmp_path / "out.safetensors"]):
        done = torchkeep(*command)
        assert done.status and "only this machine's part of step 1" in " ".join((done.out + done.err).split())
    assert torchkeep("verify", disk).out.startswith("a part ")
    for read in (tk.read, lambda path: tk.sync(path, tmp_path / "copy")):
        with pytest.raises(tk.DamagedError, match="only this machine's part of step 1"):
            read(disk)
    with tk.Checkpointer(disk, {"notes": {}}) as ckpt, pytest.raises(tk.DamagedError, match="with replicas="):
        ckpt.resume()


def test_a_directory_that_is_not_shared_points_to_replicas(tmp_path):
    with pytest.raises(tk.StorageError, match="pass replicas=1"):
        on_ranks(2, job, tmp_path, steps=[1], replicas=None)


def test_too_few_machines_are_a_warning(tmp_path):
    (_, _, (message,)), (_, _, none) = on_ranks(2, job, tmp_path, "aa", [1])
    assert "replicas=1 needs 2 machines" in message and none == []
    assert tk.read(tmp_path / "a")["model"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": -1}, "replicas= must be a whole number"),
        ({"replicas": True}, "replicas= must be a whole number"),
        ({"replicas": 1, "spare": "spare"}, "cannot have a spare"),
        ({"replicas": 1, "directory": "memory://run"}, "is a URL"),
        ({"mirror_every": 5}, "Give mirror= too"),
        ({"mirror_every": 0, "mirror": "mirror"}, "mirror_every= is a whole number"),
    ],
)
def test_wrong_arguments_are_refused(run, options, message):
    with pytest.raises(tk.UsageError, match=message):
        tk.Checkpointer(**{"directory": run, "state": {"notes": {}}, **options})


def upload(root, disks, mirror, **options):
    """Returns the files that this rank has written to a local mirror."""
    os.environ["GROUP_RANK"] = str(dist.get_rank())
    written, create = [], os.open

    def noting(path, flags, *arguments):
        if flags & os.O_CREAT and "/mirror/" in str(path) and ".rank" in str(path):
            written.append(os.path.basename(path))
        return create(path, flags, *arguments)

    os.open = noting
    state = build()
    ckpt = tk.Checkpointer(root / disks[dist.get_rank()], state, mirror=mirror[dist.get_rank()], **options)
    for step in (1, 2, 3):
        train_step(state)
        ckpt.save(step)
    saved = values(state)
    ckpt.close()
    return written, saved


@pytest.mark.parametrize(("disks", "replicas"), [("abc", 1), ("aaa", None)], ids=["own disks", "shared"])
def test_each_machine_uploads_its_own_files_and_the_mirror_has_an_ordinary_checkpoint(tmp_path, disks, replicas):
    mirror = tmp_path / "mirror"
    results = on_ranks(3, upload, tmp_path, disks, [mirror] * 3, replicas=replicas, keep=tk.Last(1))
    for rank, (written, _) in enumerate(results):
        assert written and all(f".rank{rank}." in name for name in written)
    assert steps_in(mirror) == [3] and not list(mirror.glob("*/.part"))
    assert_same(list(tk.read(mirror)["model"].values()), results[0][1][:6])
    assert torchkeep("verify", mirror).status == 0


def test_rank_0_uploads_all_of_a_shared_directory_to_a_mirror_that_only_it_reaches(tmp_path):
    mirrors = [tmp_path / "mirror", tmp_path / "another"]
    on_ranks(2, upload, tmp_path, "aa", mirrors)
    assert steps_in(mirrors[0]) == [1, 2, 3] and not mirrors[1].exists()


def test_machines_with_their_own_disks_must_share_the_mirror(tmp_path):
    mirrors = [tmp_path / name for name in ("mirror", "another", "a third")]
    with pytest.raises((tk.StorageError, tk.TorchkeepWarning), match="Not all machines reach the same"):
        on_ranks(3, upload, tmp_path, "abc", mirrors, replicas=1, timeout=2)


def through_a_bucket(root, url, options):
    options = {"mirror": url, "storage_options": options, "mirror_every": timedelta(hours=1)}
    _, saved, _ = job(root, steps=[1, 2, 3], **options)
    assert_resumes(root, 3, saved, "xyz", **options)


def test_new_machines_resume_from_a_bucket(tmp_path, s3):
    on_ranks(3, through_a_bucket, tmp_path, s3.url(tmp_path.name), s3.options)


def never_close(root):
    never_close.ckpt = ckpt = tk.Checkpointer(
        root / "abc"[dist.get_rank()], build(), replicas=1, mirror=root / "mirror"
    )
    ckpt.save(1)


def test_the_last_checkpoint_reaches_the_mirror_when_the_ranks_end_without_closing(tmp_path):
    on_ranks(3, never_close, tmp_path)
    assert steps_in(tmp_path / "mirror") == [1]


def test_a_shared_directory_may_have_a_mirror_on_rank_0_alone(tmp_path):
    mirrors = [tmp_path / "mirror", None]
    on_ranks(2, upload, tmp_path, "aa", mirrors)
    assert steps_in(mirrors[0]) == [1, 2, 3]
    with pytest.raises(tk.UsageError, match="Give all ranks the same mirror="):
        on_ranks(2, upload, tmp_path, "bc", mirrors, replicas=1)


def score_on_new_machines(root):
    options = {"keep": [tk.Last(1), tk.Best("loss", mode="min")], "mirror": root / "mirror"}
    job(root, "ab", [1, 2], scores={1: 1.0, 2: 3.0}, **options)
    with tk.Checkpointer(root / "xy"[dist.get_rank()], build(), replicas=1, **options) as ckpt:
        ckpt.resume()
        return [ckpt.maybe_save(step, metrics={"loss": loss}) for step, loss in [(3, 2.0), (4, 0.5)]]


def test_a_new_best_has_to_beat_one_that_only_the_mirror_has(tmp_path):
    assert on_ranks(2, score_on_new_machines, tmp_path) == [[False, True]] * 2


def stop_while_mending(root):
    _, saved, _ = job(root, "ab", [1, 2, 3])
    state, create, signalled = build(), os.open, []

    def signal_at_the_first_copy(path, flags, *arguments):
        if flags & os.O_CREAT and ".rank" in str(path) and not signalled:
            signalled.append(path)
            os.kill(os.getpid(), signal.SIGTERM)
        return create(path, flags, *arguments)

    if dist.get_rank() == 1:
        os.open = signal_at_the_first_copy
    with pytest.raises(tk.Preempted), tk.Checkpointer(root / "ax"[dist.get_rank()], state, replicas=1, every=9) as ckpt:
        ckpt.resume()
        ckpt.wait()
        ckpt.save(4)
    assert [copies_of_ranks(root, step) for step in (1, 3, 4)] == [{2}, {3}, {2}]  # "b" still has its own
    assert_resumes(root, 1, saved, "ax", source=1)
    assert copies_of_ranks(root, 1) == {3}


def test_a_signal_to_stop_leaves_the_rest_of_the_lost_copies_to_the_next_job(tmp_path):
    on_ranks(2, stop_while_mending, tmp_path)
