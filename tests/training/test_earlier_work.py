"""A directory with any sign of earlier work is never a silent fresh start, and that work is never cleared."""

import shutil

import pytest

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.runs import files_in, marked, save_steps, steps_in


@pytest.mark.parametrize("lost", ["manifest.json", "*.json"])
@pytest.mark.parametrize("steps", [[10], [10, 20, 30]], ids=str)
def test_folders_that_lost_their_manifests_get_a_warning_and_stay(run, steps, lost):
    save_steps(run, steps)
    for path in run.glob(f"*/{lost}"):
        path.unlink()
    before = files_in(run)
    with pytest.warns(tk.TorchkeepWarning, match=rf"no manifest.json in .*step-0*{steps[-1]}-.*starts afresh"):
        assert save_steps(run, [1, 40], keep=[tk.Last(1)]) == 0
    assert save_steps(run, [50], keep=[tk.Last(1)]) == 40
    assert files_in(run).items() >= before.items()
    assert torchkeep("ls", run).out.count("No manifest") == len(steps)


def test_a_resume_says_that_a_later_checkpoint_has_lost_its_manifest(run):
    save_steps(run, [10, 20])
    manifest = tk.find(run).path / "manifest.json"
    text = manifest.read_bytes()
    manifest.unlink()
    with pytest.warns(tk.TorchkeepWarning, match="goes on from step 10"):
        save_steps(run, [11])
    manifest.write_bytes(text)
    assert tk.read(manifest.parent)["notes"] == {"mark": 20}


def test_a_save_without_a_resume_warns_too(run):
    save_steps(run, [10])
    (tk.find(run).path / "manifest.json").unlink()
    with pytest.warns(tk.TorchkeepWarning, match="no manifest"), tk.Checkpointer(run, marked()) as ckpt:
        ckpt.save(1)


def test_a_mirror_that_lost_its_manifests_is_no_silent_fresh_start(tmp_path):
    save_steps(tmp_path / "mirror", [10])
    (tk.find(tmp_path / "mirror").path / "manifest.json").unlink()
    before = files_in(tmp_path / "mirror")
    with pytest.warns(tk.TorchkeepWarning, match="no manifest"):
        save_steps(tmp_path / "run", [20, 30], mirror=tmp_path / "mirror")
    assert files_in(tmp_path / "mirror").items() >= before.items()


def test_a_workspace_resumes_as_find_sees_it(run):
    save_steps(run / "checkpoints", [30])
    assert save_steps(run, [40]) == 30
    assert steps_in(run) == steps_in(run / "checkpoints") == [30, 40]


@pytest.mark.parametrize("name", ["best", "step-30", "old/final"])
def test_a_renamed_checkpoint_is_named_with_the_way_to_go_on(run, name):
    save_steps(run, [30])
    (run / "a link to nowhere").symlink_to(run / "gone")
    (run / name).parent.mkdir(exist_ok=True)
    tk.find(run).path.rename(run / name)
    with pytest.warns(tk.TorchkeepWarning, match=f"{run / name} holds step 30.*initial="):
        assert save_steps(run, []) == 0
    assert save_steps(run, [], initial=run / name) == 30


@pytest.mark.parametrize("nested", ["run", "backup/run", "run/checkpoints"])
def test_a_run_that_a_copy_has_nested_is_named(tmp_path, run, nested):
    save_steps(tmp_path / "original", [30])
    shutil.copytree(tmp_path / "original", run / nested)
    with pytest.warns(tk.TorchkeepWarning, match="holds step 30"):
        save_steps(run, [])


def test_a_checkpoint_given_as_the_directory_is_named(run):
    save_steps(run, [30])
    with pytest.warns(tk.TorchkeepWarning, match="holds step 30"):
        save_steps(tk.find(run).path, [])


def test_starting_weights_in_the_directory_are_no_sign_of_training(run):
    tk.save(run / "start", marked())
    assert save_steps(run, [1]) == 0


def test_a_pruned_folder_with_a_stray_file_is_not_called_unfinished(run):
    save_steps(run, [10])
    (tk.find(run).path / ".DS_Store").write_bytes(b"Bud1")
    save_steps(run, [20, 30], keep=[tk.Last(1)])
    assert torchkeep("ls", run, "--json").json["leftovers"] == []


def test_a_run_of_thinned_checkpoints_says_so_and_its_advice_works(run):
    save_steps(run, [10, 20], keep=[tk.Last(1), tk.Every(10, entries=["weights"])])
    shutil.rmtree(tk.find(run).path)
    state = marked()
    with tk.Checkpointer(run, state) as ckpt:
        with pytest.raises(tk.NotFoundError, match="Steps 10 were thinned"):
            ckpt.resume()
        with pytest.warns(tk.InexactWarning):
            ckpt.resume(10, strict=False)
    assert state["weights"].eq(10).all()


def test_changed_line_ends_are_named_as_the_cause(run):
    save_steps(run, [10])
    path = tk.find(run).path / "manifest.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(tk.DamagedError, match="line ends"):
        save_steps(run, [])


def test_the_newest_checkpoint_under_another_name_is_not_passed_over_in_silence(run):
    save_steps(run, [10, 1000])
    tk.find(run).path.rename(run / "final")
    with pytest.warns(tk.TorchkeepWarning, match="final holds step 1000"):
        assert save_steps(run, []) == 10
    assert save_steps(run, [1001], run / "final") == 1000
    assert save_steps(run, []) == 1001


@pytest.mark.parametrize("moved_to", ["ckpts", "run/checkpoints"])
def test_a_workspace_whose_run_has_been_moved_inside_it_is_named(run, moved_to):
    for folder in ("configs", "logs"):
        (run / folder).mkdir(parents=True)
    save_steps(run / moved_to, [30])
    with pytest.warns(tk.TorchkeepWarning, match="holds step 30"):
        save_steps(run / "checkpoints", [])


def test_save_does_not_write_over_a_checkpoint_that_lost_its_manifest(run):
    tk.save(run, marked())
    (run / "manifest.json").unlink()
    before = files_in(run)
    with pytest.raises(tk.UsageError, match="already exists"):
        tk.save(run, marked())
    assert files_in(run) == before
