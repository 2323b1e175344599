"""A Run changes the process's logging, so each is opened in a process of its own."""

import argparse
import errno
import io
import logging
import os
import shutil
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch.distributed as dist
import yaml
from torch import nn

import torchkeep as tk
from tests.processes import Child, in_new_process
from tests.runs import collected_warnings, marked, save_steps


def _printing(function, args, environment):
    for name in ("RANK", "SLURM_PROCID"):
        os.environ.pop(name, None)
    os.environ.update(environment)
    with redirect_stderr(io.StringIO()) as console, redirect_stdout(console):
        function(*args)
    return console.getvalue()


def console_of(function, *args, **environment):
    return in_new_process(_printing, function, args, environment)


def log_of(run, rank=0):
    return (run / "logs" / f"rank{rank}.log").read_text(encoding="utf-8")


def configs_of(run):
    return {path.name: yaml.safe_load(path.read_bytes()) for path in (run / "configs").iterdir()}


def open_with(directory, *configs):
    for config in configs:
        tk.Run(directory, config=config)


def train(directory, config=None):
    run = tk.Run(directory, config=config)
    with run.checkpointer({"model": nn.Linear(2, 2)}, keep=[tk.Last(1)]) as ckpt:
        ckpt.save(ckpt.resume().step + 1)
    run.log.info("trained")


def test_a_workspace_holds_checkpoints_a_config_and_a_log_that_appends(run):
    config = argparse.Namespace(lr=0.1, layers=(2, 3), name="größe")
    console_of(train, run, config)
    console = console_of(train, run, config)

    plain = {"lr": 0.1, "layers": [2, 3], "name": "größe"}
    assert configs_of(run) == {"config.yaml": plain}
    assert [(found.step, found.config) for found in tk.checkpoints(run / "checkpoints")] == [(2, plain)]
    assert [log_of(run).count(word) for word in ("Saved", "Resumed", "trained")] == [2, 1, 2]
    assert [console.count(word) for word in ("Saved", "Resumed", "trained")] == [1, 1, 1]


def test_a_different_config_gets_a_new_file_and_an_equal_one_does_not(run):
    first, second = {"lr": 1, "limit": float("nan")}, {"lr": True, "limit": float("nan")}
    console = console_of(open_with, run, first, dict(reversed(first.items())), second, first, None, second, {})
    assert {path.name: path.read_text() for path in (run / "configs").iterdir()} == {
        "config.yaml": "lr: 1\nlimit: .nan\n",
        "config.2.yaml": "lr: true\nlimit: .nan\n",
        "config.3.yaml": "{}\n",
    }
    assert "config.2.yaml" in console


def test_a_config_file_that_is_no_yaml_is_left_alone(run):
    (run / "configs").mkdir(parents=True)
    (run / "configs" / "config.yaml").write_bytes(b"lr: [\xff")
    console_of(open_with, run, {"lr": 1})
    assert (run / "configs" / "config.yaml").read_bytes() == b"lr: [\xff"
    assert (run / "configs" / "config.2.yaml").read_text() == "lr: 1\n"


def _save_named_configs(directory):
    run = tk.Run(directory)
    run.save_config("model", {"width": 8, "api_key": "hunter2"})
    run.save_config("lightning.yaml", {"devices": 1})
    for name in ("../model", "", None):
        with pytest.raises(tk.UsageError, match="plain name"):
            run.save_config(name, {})


def test_configs_are_saved_by_name_without_their_secrets(run):
    console_of(_save_named_configs, run)
    assert configs_of(run) == {"model.yaml": {"width": 8, "api_key": "***"}, "lightning.yaml": {"devices": 1}}


def _open_without_hard_links(directory):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links on this mount")

    os.link = refuse
    open_with(directory, {"lr": 1}, {"lr": 2}, {"lr": 1})


def test_configs_are_saved_on_a_mount_without_hard_links(run):
    console_of(_open_without_hard_links, run)
    assert configs_of(run) == {"config.yaml": {"lr": 1}, "config.2.yaml": {"lr": 2}}


def _open_together(root, number, count, config):
    opener = tk.Run
    (root / f"ready{number}").touch()
    while len(list(root.glob("ready*"))) < count:
        time.sleep(0.001)
    for trial in range(10):
        run = opener(root / str(trial), config=config)
        run.log.info("%s process %d", run.id, number)


def test_all_ranks_create_it_at_once_and_only_rank_0_prints(tmp_path):
    ranks = [Child(_printing, _open_together, (tmp_path, n, 3, {"rank": n}), {"RANK": str(n)}) for n in range(3)]
    assert [len(rank.result().splitlines()) for rank in ranks] == [10, 0, 0]
    for run in (tmp_path / str(trial) for trial in range(10)):
        assert configs_of(run) == {"config.yaml": {"rank": 0}}
        assert [log_of(run, n).split()[-1] for n in range(3)] == ["0", "1", "2"]
        assert {log_of(run, n).split()[-3] for n in range(3)} == {(run / "run-id.txt").read_text().strip()}


def _ids_of(first, moved, second):
    before = tk.Run(first).id
    first.rename(moved)
    return before, tk.Run(moved, config={"lr": 1}).id, tk.Run(first).id, tk.Run(second).id


def test_the_id_stays_with_the_workspace_from_before_its_first_checkpoint(tmp_path):
    before, moved, *others = in_new_process(_ids_of, tmp_path / "a", tmp_path / "moved", tmp_path / "b")
    assert before == moved
    assert len({before, *others}) == 3


def test_processes_that_know_no_rank_lose_no_config_and_double_none(tmp_path):
    for child in [Child(_printing, _open_together, (tmp_path, n, 4, {"lr": n % 2}), {}) for n in range(4)]:
        child.result()
    for run in (tmp_path / str(trial) for trial in range(10)):
        assert sorted(config["lr"] for config in configs_of(run).values()) == [0, 1]
        assert log_of(run).count(" process ") == 4


@pytest.mark.parametrize(("environment", "rank"), [({"SLURM_PROCID": "3"}, 3), ({"SLURM_PROCID": "1", "RANK": "5"}, 5)])
def test_the_launcher_gives_the_rank(run, environment, rank):
    console_of(open_with, run, None, **environment)
    assert os.listdir(run / "logs") == [f"rank{rank}.log"]


def _open_in_a_group(directory, meeting):
    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=0, world_size=1)
    tk.Run(directory)
    dist.destroy_process_group()


def test_a_process_group_overrules_the_launcher(run, tmp_path):
    console_of(_open_in_a_group, run, tmp_path / "meeting", RANK="7", GLOO_SOCKET_IFNAME="lo")
    assert os.listdir(run / "logs") == ["rank0.log"]


def _train_with_own_logging(directory, setup):
    from rich.logging import RichHandler

    if setup == "before":
        logging.basicConfig(level=logging.INFO)
    run = tk.Run(directory)
    if setup == "after":
        logging.basicConfig()
    elif setup == "rich":
        logging.basicConfig(handlers=[RichHandler()])
    elif setup == "file":
        logging.basicConfig(filename=directory / "own.log")
    train(directory)
    run.log.error("diverged")


@pytest.mark.parametrize("setup", ["none", "before", "after", "rich", "file"])
def test_each_line_appears_once_whatever_logging_the_script_sets_up(run, setup):
    console = console_of(_train_with_own_logging, run, setup)
    for text in [console, log_of(run), *([(run / "own.log").read_text()] if setup == "file" else [])]:
        assert [text.count(word) for word in ("Saved", "trained", "diverged")] == [1, 1, 1]


@pytest.mark.parametrize("setup", ["none", "before"])
def test_another_rank_prints_only_what_went_wrong(run, setup):
    (line,) = console_of(_train_with_own_logging, run, setup, RANK="2").splitlines()
    assert line.endswith("ERROR [rank 2] diverged")
    assert [log_of(run, 2).count(word) for word in ("Saved", "trained", "diverged")] == [1, 1, 1]


def _use_two_runs(first_directory, second_directory):
    first, second = tk.Run(first_directory), tk.Run(second_directory)
    first.log.info("one")
    second.log.info("two")
    for run in (first, second):
        with run.checkpointer({"model": nn.Linear(2, 2)}) as ckpt:
            ckpt.save(1)


def test_two_runs_keep_their_lines_apart(tmp_path):
    console = console_of(_use_two_runs, tmp_path / "a", tmp_path / "b")
    assert len(console.splitlines()) == 4
    for run, word in [(tmp_path / "a", "one"), (tmp_path / "b", "two")]:
        own, saved = log_of(run).splitlines()
        assert own.endswith(word)
        assert f"Saved {run}" in saved


def _cause_a_warning(directory):
    warnings.simplefilter("always", tk.TorchkeepWarning)
    logging.basicConfig()
    tk.Run(directory)
    tk.count_parameters(nn.LazyLinear(2))


def test_a_warning_reaches_the_file_and_is_printed_once(run):
    assert console_of(_cause_a_warning, run).count("The count leaves out") == 1
    assert log_of(run).count("The count leaves out") == 1


def _outlive_the_workspace(directory):
    run = tk.Run(directory)
    shutil.rmtree(directory)
    run.log.info("still here")


def test_logging_outlives_a_removed_workspace(run):
    (line,) = console_of(_outlive_the_workspace, run).splitlines()
    assert line.endswith("still here")


def _change_directory(root):
    os.chdir(root)
    run = tk.Run("run")
    os.chdir(run.checkpoints)
    run.log.info("%s", run.directory)


def test_a_relative_directory_stays_put(run):
    console_of(_change_directory, run.parent)
    assert log_of(run).endswith(f"{run}\n")


def test_what_cannot_be_a_workspace_is_explained(tmp_path):
    with pytest.raises(tk.UsageError, match="mirror="):
        console_of(open_with, "s3://bucket/run", None)
    with pytest.raises(tk.UsageError, match="RANK is 'first'"):
        console_of(open_with, tmp_path / "run", None, RANK="first")
    (tmp_path / "file").touch()
    with pytest.raises(tk.StorageError, match="give a directory"):
        console_of(open_with, tmp_path / "file", None)


def test_the_workspace_stands_for_its_checkpoints(tmp_path):
    with tk.Run(tmp_path).checkpointer({"notes": {"mark": 7}}) as ckpt:
        ckpt.save(3)
    assert tk.find(tmp_path).step == 3
    assert tk.read(tmp_path)["notes"] == {"mark": 7}


def _train_and_warn(directory):
    with collected_warnings() as messages:
        run = tk.Run(directory)
        with run.checkpointer(marked()) as ckpt:
            step = ckpt.resume().step
            ckpt.save(step + 1)
    return step, run.checkpoints, messages


@pytest.mark.parametrize("inside", [None, "checkpoints", "checkpoints/step-00000001-0000"])
def test_a_run_that_lies_in_the_workspace_itself_is_continued_there(run, inside):
    save_steps(run, [30])
    if inside:
        (run / inside).mkdir(parents=True)
    assert in_new_process(_train_and_warn, run) == (30, run, [])
    assert tk.find(run).step == 31


def test_checkpoints_in_both_places_are_a_warning(run, tmp_path):
    save_steps(run / "checkpoints", [30])
    save_steps(tmp_path / "other", [1])
    stray = tk.find(tmp_path / "other").path
    stray.rename(run / stray.name)
    step, folder, (message,) = in_new_process(_train_and_warn, run)
    assert (step, folder) == (30, run / "checkpoints")
    assert f"Both {run} and {run / 'checkpoints'} hold checkpoints" in message
