"""Machines with disks of their own share a mirror that is sometimes away, so their lines of the run can diverge."""

import json
import shutil

import pytest
import xxhash

import torchkeep as tk
from tests.runs import collected_warnings, flip_bit, mark_of, marked, save_steps, steps_in

pytestmark = pytest.mark.slow


class Cluster:
    def __init__(self, root):
        self.root, self.mirror = root, root / "mirror"
        (root / "mount").mkdir()
        self.mirror.symlink_to(root / "mount")

    def job(self, machine, steps=(), *source):
        """Returns the step that it resumed from, and its warnings."""
        with collected_warnings() as warnings:
            step = save_steps(self.root / machine, steps, *source, mirror=self.mirror, keep=[tk.Last(3)])
        return step, warnings

    def job_in_an_outage(self, machine, steps, *source):
        (self.root / "mount").rename(self.root / "away")
        with collected_warnings(), pytest.raises(tk.StorageError, match="has not caught up"):
            save_steps(self.root / machine, steps, *source, mirror=self.mirror, keep=[tk.Last(3)], timeout=0.05)
        (self.root / "away").rename(self.root / "mount")


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


@pytest.mark.parametrize("stale_steps", [[20], range(11, 30)], ids=["one save", "more saves than the other"])
def test_the_line_that_is_trained_furthest_goes_on_and_both_are_named(cluster, stale_steps):
    cluster.job("a", [10])
    cluster.job_in_an_outage("a", stale_steps)
    assert cluster.job("b", [500, 1000]) == (10, [])
    stale = tk.find(cluster.root / "a")

    step, (warning,) = cluster.job("a", [1010])
    assert step == 1000
    assert "step 1000 in" in warning
    assert f"step {stale.step} in {stale.path}" in warning
    assert "trained furthest" in warning
    assert stale.path.is_dir()
    assert cluster.job("a") == cluster.job("c") == (1010, [])


def test_a_disk_that_is_further_than_the_mirror_wins_too(cluster):
    cluster.job("a", [10])
    cluster.job_in_an_outage("a", [1000])
    cluster.job("b", [20, 30, 40])
    step, (warning,) = cluster.job("a", [1010])
    assert step == 1000
    assert "step 40 in" in warning
    assert cluster.job("b")[0] == 1010


def test_a_rewind_wins_over_a_line_that_went_on_from_what_it_abandoned(cluster):
    cluster.job("a", [10, 20])
    cluster.job_in_an_outage("a", [15], 10)
    assert cluster.job("b", [1000]) == (20, [])
    step, (warning,) = cluster.job("a", [16])
    assert step == 15
    assert "deliberately rewound" in warning
    assert "step 1000 in" in warning
    assert cluster.job("c") == (16, [])


def test_falling_back_past_damage_is_no_rewind(cluster):
    cluster.job("a", [10, 20])
    flip_bit(tk.find(cluster.root / "a").path / "weights.safetensors")
    cluster.job_in_an_outage("a", [15])
    cluster.job("b", [1000])
    assert cluster.job("a")[0] == 1000


def test_a_stale_disk_follows_a_rewind_that_was_made_elsewhere(cluster):
    cluster.job("a", [10, 20, 30])
    cluster.job("b", [15], 10)
    step, (warning,) = cluster.job("a")
    assert step == 15
    assert "step 30 in" in warning


def test_the_other_line_can_be_chosen_as_the_warning_says(cluster):
    cluster.job("a", [10])
    cluster.job_in_an_outage("a", [20])
    cluster.job("b", [1000])
    step, (warning,) = cluster.job("a", [21], tk.find(cluster.root / "a").path)
    assert step == 20
    assert "abandons step 1000" in warning
    assert cluster.job("a") == cluster.job("c") == (21, [])


def test_if_the_furthest_line_is_damaged_the_other_is_not_lost(cluster):
    cluster.job("a", [10])
    cluster.job_in_an_outage("a", [20])
    cluster.job("b", [1000])
    flip_bit(tk.find(cluster.mirror).path / "weights.safetensors")
    assert cluster.job("a")[0] == 20


def test_a_spare_that_went_on_unseen_is_not_abandoned(tmp_path):
    run, spare = tmp_path / "run", tmp_path / "spare"
    save_steps(run, [10])
    shutil.copytree(run, spare)
    save_steps(spare, [1000])
    save_steps(run, [20, 30, 40])
    with pytest.warns(tk.TorchkeepWarning, match="diverged"):
        assert save_steps(run, [], spare=spare) == 1000


def as_the_first_release_wrote_it(run):
    for path in run.glob("*/manifest.json"):
        fields = json.loads(path.read_bytes())
        del fields["checksum"], fields["left_behind"], fields["rewound"]
        body = f",{json.dumps(fields, indent=2)[1:]}\n"
        path.write_text(f'{{\n  "checksum": "{xxhash.xxh3_64_hexdigest(body.encode())}"{body}')


def test_a_stale_disk_that_the_first_release_wrote_does_not_win_by_its_many_saves(cluster):
    cluster.job("a", [10])
    cluster.job_in_an_outage("a", range(11, 21))
    as_the_first_release_wrote_it(cluster.root / "a")
    cluster.job("b", [1000])
    assert cluster.job("a")[0] == 1000


def test_the_runs_own_directory_as_a_source_means_the_newest_anywhere(cluster):
    cluster.job("a", [10])
    cluster.job("b", [1000])
    assert cluster.job("a", [], cluster.root / "a") == (1000, [])


def test_a_rewind_that_the_first_release_wrote_still_holds(run):
    save_steps(run, [10, 20, 30])
    save_steps(run, [15], 10)
    as_the_first_release_wrote_it(run)
    assert save_steps(run, [16]) == 15
    assert steps_in(run) == [10, 15, 16]


@pytest.mark.parametrize("thinned_first", [False, True])
def test_a_thinned_copy_never_hides_a_whole_one(tmp_path, run, thinned_first):
    keep, whole, archive = [tk.Last(1), tk.Every(10, entries=["weights"])], tmp_path / "whole", tmp_path / "archive"
    save_steps(run, [10], keep=keep)
    shutil.copytree(run, whole)
    save_steps(run, [20], keep=keep)
    for source in [run, whole] if thinned_first else [whole, run]:
        tk.sync(source, archive)
    assert [(info.step, info.complete) for info in tk.checkpoints(archive)] == [(10, True), (20, True)]
    save_steps(archive, [30], keep=[tk.Last(100)])
    state = marked()
    with tk.Checkpointer(archive, state) as ckpt:
        ckpt.resume(10)
        assert mark_of(state) == 10


def test_a_further_run_that_was_started_separately_is_named(tmp_path, run):
    save_steps(run, [1])
    save_steps(tmp_path / "mirror", [11])
    with collected_warnings() as warnings, pytest.raises(tk.StorageError, match="another run"):
        save_steps(run, [], mirror=tmp_path / "mirror")
    assert "The mirror holds step 11 in" in warnings[0]
