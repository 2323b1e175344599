import os
import shutil

import pytest

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import files_in, mark, mark_of, marked, resume_elsewhere, resumed_mark, save_steps, steps_in


def test_order_follows_the_step_and_not_names_or_file_times(tmp_path, run):
    steps = [9, 10, 100, 99_999_999, 100_000_000]
    save_steps(tmp_path / "original", steps)
    shutil.copytree(tmp_path / "original", run)
    for age, info in enumerate(tk.checkpoints(run)):
        for path in (info.path, *info.path.iterdir()):
            os.utime(path, (1e9 - age * 1000,) * 2)
    assert steps_in(run) == steps
    assert resumed_mark(run) == steps[-1]
    save_steps(run, [10**12], keep=[tk.Last(2)])
    assert steps_in(run) == [steps[-1], 10**12]


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize(
    ("counts", "kept"), [(None, [0, 1, 2, 3]), ([], [3]), ([1], [3]), ([1, 3], [1, 2, 3]), ([9], [0, 1, 2, 3])], ids=str
)
def test_a_checkpoint_stays_if_any_rule_wants_it_and_the_newest_always(run, counts, kept, background):
    save_steps(run, range(4), keep=counts and [tk.Last(n) for n in counts], background=background)
    assert steps_in(run) == kept
    assert sum(path.is_dir() for path in run.iterdir()) == len(kept)


def test_retention_counts_what_earlier_processes_saved(run):
    in_new_process(save_steps, run, [1, 2, 3])
    in_new_process(save_steps, run, [4], keep=[tk.Last(2)])
    assert steps_in(run) == [3, 4]


def test_a_checkpoint_deleted_by_hand_does_not_count_as_kept(run):
    with tk.Checkpointer(run, marked(), keep=[tk.Last(2)], background=False) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
        shutil.rmtree(tk.find(run).path)
        ckpt.save(3)
    assert steps_in(run) == [1, 3]


def test_files_that_are_not_ours_are_untouched(run):
    names = ["notes.txt", ".DS_Store", "step-backup/model.safetensors", "step100.pth", "step-00000001-abcd/mine.txt"]
    for name in [*names, "step-00000002-beef", "logs/manifest.json"]:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text(name)
    (run / "step-empty").mkdir()
    before = files_in(run)
    with pytest.warns(tk.TorchkeepWarning, match="another tool"):
        assert save_steps(run, [1, 2, 3], keep=[tk.Last(1)]) == 0
    assert steps_in(run) == [3]
    assert files_in(run).items() >= before.items()
    assert (run / "step-empty").is_dir()


@pytest.mark.parametrize("name", ["step-backup", "best", "{}.bak", "{} copy"])
def test_a_users_copy_of_a_checkpoint_inside_the_run_is_untouched(run, name):
    save_steps(run, [1])
    path = tk.find(run).path
    backup = shutil.copytree(path, run / name.format(path.name))
    before = files_in(backup)
    save_steps(run, [2, 3], keep=[tk.Last(1)])
    assert files_in(backup) == before
    assert steps_in(run) == [3]


def test_a_users_file_inside_a_checkpoint_survives_pruning(run):
    save_steps(run, [1])
    path = tk.find(run).path
    mine = {"samples.txt": b"mine", "export.safetensors": b"mine too"}
    for name, data in mine.items():
        (path / name).write_bytes(data)
    save_steps(run, [2, 3], keep=[tk.Last(1)])
    save_steps(run, [4], keep=[tk.Last(1)])
    assert steps_in(run) == [4]
    assert files_in(path) == mine


def test_a_committed_checkpoint_never_changes(run):
    save_steps(run, [1])
    path = tk.find(run).path
    before = files_in(path)
    save_steps(run, [2, 2, 3])
    save_steps(run, [4], 2)
    assert files_in(path) == before


@pytest.mark.parametrize("step", [1, 2, 3])
def test_saving_into_a_used_directory_without_resuming_is_refused(run, step):
    save_steps(run, [1, 2])
    before = files_in(run)
    with (
        pytest.raises(tk.UsageError, match=r"(?s)resume.*director") as raised,
        tk.Checkpointer(run, marked(), keep=[tk.Last(1)]) as ckpt,
    ):
        ckpt.save(step)
    assert str(run) in str(raised.value)
    assert files_in(run) == before


@pytest.mark.parametrize("keep", [None, [tk.Last(2)]])
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (None, {"loss": 1.0}, {"loss": 1.0}),
        ({"loss": 1.0}, None, {"loss": 1.0}),
        ({"loss": 1.0, "top1": 0.5}, {"loss": 2.0}, {"loss": 2.0, "top1": 0.5}),
    ],
)
def test_a_step_saved_twice_is_one_checkpoint_with_the_later_state_and_all_metrics(run, keep, first, second, expected):
    state = marked()
    with tk.Checkpointer(run, state, keep=keep) as ckpt:
        ckpt.save(500)
        ckpt.save(1000, metrics=first)
        mark(state, 2)
        ckpt.save(1000, metrics=second)
    assert [(info.step, info.metrics) for info in tk.checkpoints(run, abandoned=True)] == [(500, {}), (1000, expected)]
    assert sum(path.is_dir() for path in run.iterdir()) == 2
    assert mark_of(tk.read(tk.find(run).path)) == 2


def test_metrics_survive_a_second_save_by_a_restarted_process(run):
    with tk.Checkpointer(run, marked()) as ckpt:
        ckpt.save(5, metrics={"loss": 1.0})
    in_new_process(save_steps, run, [5])
    assert [info.metrics for info in tk.checkpoints(run, abandoned=True)] == [{"loss": 1.0}]


@pytest.mark.parametrize("by_path", [False, True])
def test_a_rewind_abandons_later_checkpoints_without_deleting_them(run, by_path):
    save_steps(run, [100, 200, 300])
    assert in_new_process(save_steps, run, [150], tk.find(run, 100).path if by_path else 100) == 100
    assert steps_in(run) == [100, 150]
    assert sorted(steps_in(run, abandoned=True)) == [100, 150, 200, 300]
    assert resumed_mark(run) == 150
    save_steps(run, [200, 400], keep=[tk.Last(1)])
    assert steps_in(run) == [400]
    assert sorted(steps_in(run, abandoned=True)) == [200, 300, 400]


def test_a_rewind_that_saves_nothing_changes_nothing(run):
    save_steps(run, [100, 200])
    assert resumed_mark(run, 100) == 100
    assert resumed_mark(run) == 200


def test_a_source_rewinds_every_time(run):
    save_steps(run, [100, 200])
    assert [save_steps(run, [step], 100) for step in (150, 120)] == [100, 100]
    assert steps_in(run) == [100, 120]
    assert sorted(steps_in(run, abandoned=True)) == [100, 120, 150, 200]


def test_a_rewind_can_be_undone_by_resuming_from_an_abandoned_path(run):
    save_steps(run, [100, 200, 300])
    path = tk.find(run).path
    save_steps(run, [150], 100)
    assert save_steps(run, [400], path) == 300
    assert steps_in(run) == [100, 200, 300, 400]


def test_saving_at_the_step_rewound_to_makes_it_the_head(run):
    save_steps(run, [100, 200])
    save_steps(run, [100], 100)
    assert steps_in(run) == [100]
    assert sorted(steps_in(run, abandoned=True)) == [100, 200]


def test_initial_starts_a_run_once_and_a_restart_keeps_its_progress(tmp_path, run):
    save_steps(tmp_path / "base", [100])
    initial = tk.find(tmp_path / "base").path
    before = files_in(tmp_path / "base")
    outcome = resume_elsewhere(run, marked, initial=initial)
    assert (outcome.path, mark_of(outcome.state)) == (initial, 100)
    save_steps(run, [150], initial=initial, keep=[tk.Last(1)])
    assert resumed_mark(run, initial=initial) == 150
    assert resumed_mark(run, initial=tmp_path / "gone since") == 150
    assert files_in(tmp_path / "base") == before


def test_listing_a_run_that_has_not_started_finds_and_makes_nothing(run):
    assert steps_in(run) == []
    assert tk.find(run) is None
    assert not run.exists()


def test_find_takes_what_resume_takes(run):
    save_steps(run, [0, 1, 2])
    first = tk.checkpoints(run)[0]
    assert [tk.find(run, which).step for which in (None, "last", 0, 1, first.path)] == [2, 2, 0, 1, 0]
    assert tk.find(run, 7) is None


@pytest.mark.parametrize("n", [0, -1, 1.5, "3", None, True])
def test_last_needs_a_positive_whole_number(n):
    with pytest.raises(tk.UsageError):
        tk.Last(n)
