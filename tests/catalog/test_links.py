"""A step's folder may be a link to a checkpoint that is kept elsewhere. Nothing is ever deleted through one."""

import shutil

import pytest

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.runs import files_in, save_steps, steps_in


def move_and_link(checkpoint, archive):
    """Returns the files of the checkpoint, which is now in the archive."""
    shutil.move(checkpoint, archive)
    checkpoint.symlink_to(archive)
    return files_in(archive)


@pytest.mark.parametrize("place", ["run", "mirror"])
def test_retention_leaves_a_linked_checkpoint_alone(tmp_path, run, place):
    options = {"mirror": tmp_path / "mirror", "keep": [tk.Last(1)]}
    save_steps(run, [1], **options)
    archived = move_and_link(tk.find(tmp_path / place).path, tmp_path / "archive")
    save_steps(run, [2], **options)
    save_steps(run, [3], **options)
    assert files_in(tmp_path / "archive") == archived
    assert steps_in(tmp_path / place) == [1, 3]


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
def test_prune_says_that_a_link_stays_and_frees_nothing_for_it(tmp_path, run, dry_run):
    save_steps(run, [1, 2, 3])
    archived = move_and_link(tk.find(run, 1).path, tmp_path / "archive")
    size_of_step_2 = sum(len(data) for name, data in files_in(tk.find(run, 2).path).items() if name != "manifest.json")
    report = torchkeep("prune", run, "--last", "1", *dry_run, "--json").json
    assert [(row["action"], row["freed"]) for row in report["checkpoints"]] == [
        ("keep", 0),
        ("delete", size_of_step_2),
        ("keep", 0),
    ]
    assert report["freed"] == size_of_step_2
    assert report["checkpoints"][0]["reasons"] == ["a link"]
    assert files_in(tmp_path / "archive") == archived


def test_prune_leaves_a_link_to_an_abandoned_checkpoint_alone(tmp_path, run):
    save_steps(run, [1, 3])
    archived = move_and_link(tk.find(run, 3).path, tmp_path / "archive")
    save_steps(run, [2], 1)
    assert "Freed 0 B" in torchkeep("prune", run, "--abandoned").out
    assert files_in(tmp_path / "archive") == archived


def test_sync_passes_over_links_to_nowhere_and_stray_files_of_ours(tmp_path):
    tree = tmp_path / "tree"
    save_steps(tree / "a", [1])
    save_steps(tree / "group" / "b", [2])
    (tree / "a" / "best").symlink_to(tree / "a" / "pruned")
    for file in tk.find(tree / "a").path.glob("weights.*"):
        shutil.copy(file, tree / "group")
    assert sorted(copy.step for copy in tk.sync(tree, tmp_path / "copy")) == [1, 2]


def test_sync_does_not_delete_a_damaged_copy_through_a_link(tmp_path, run):
    save_steps(run, [1])
    (copy,) = tk.sync(run, tmp_path / "copy")
    (copy.path / "weights.safetensors").unlink()
    archived = move_and_link(copy.path, tmp_path / "archive")
    (repaired,) = tk.sync(run, tmp_path / "copy")
    assert tk.read(repaired)["notes"] == {"mark": 1}
    assert files_in(tmp_path / "archive") == archived
