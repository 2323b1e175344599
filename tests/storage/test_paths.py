import os
import stat

import pytest

import torchkeep as tk
from tests.processes import in_new_process
from tests.runs import mark, marked, resumed_mark, save_steps, steps_in


@pytest.mark.parametrize("name", ["with space", "lr[0.1]*?", "läuft/雪", "a/b/../b/c/", "lr=1e-3,t=12:30 #1 100%"])
def test_any_directory_name_works(tmp_path, name):
    (tmp_path / "a" / "b").mkdir(parents=True)
    run = f"{tmp_path}/{name}"
    save_steps(run, [1, 2, 3], keep=[tk.Last(2)])
    assert steps_in(run) == [2, 3]
    assert resumed_mark(run) == 3


def test_a_tilde_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save_steps("~/run", [1])
    tk.save("~/one", {"n": 1})
    assert tk.read("~/one") == {"n": 1}
    assert save_steps("~/other", [], f"~/run/{tk.find('~/run').path.name}") == 1
    assert steps_in(tmp_path / "home" / "run") == [1]
    assert os.listdir(tmp_path) == ["home"]


@pytest.mark.parametrize("path", ["./~x", "./~", "~no-such-user-7f3a"])
def test_a_tilde_that_names_no_home_is_part_of_a_name(tmp_path, monkeypatch, path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save_steps(path, [1])
    assert steps_in(tmp_path / path) == [1]


def test_the_script_may_change_directory(tmp_path, run, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    state = marked()
    with tk.Checkpointer("run", state, keep=[tk.Last(1)]) as ckpt:
        monkeypatch.chdir("elsewhere")
        for step in (1, 2):
            mark(state, step)
            ckpt.save(step)
    assert os.listdir() == []
    assert steps_in(run) == [2]
    assert resumed_mark(run) == 2


def test_the_directory_may_be_a_symlink(tmp_path, run):
    (tmp_path / "scratch").mkdir()
    run.symlink_to(tmp_path / "scratch")
    save_steps(run, [1, 2, 3], keep=[tk.Last(2)])
    assert run.is_symlink()
    save_steps(run, [4], tk.find(tmp_path / "scratch", 2).path)
    assert steps_in(tmp_path / "scratch") == [2, 4]
    assert resumed_mark(run) == 4


def save_under(umask, run):
    os.umask(umask)
    save_steps(run, [1])
    tk.save(run / "one", marked())


@pytest.mark.parametrize("umask", [0o002, 0o077], ids=oct)
def test_files_follow_the_umask(run, umask):
    in_new_process(save_under, umask, run)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (run, *run.rglob("*"))}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.mark.parametrize("below", ["", "run"])
def test_a_file_in_place_of_the_directory_is_a_clear_error(tmp_path, below):
    (tmp_path / "model.pt").write_text("mine")
    with pytest.raises((tk.StorageError, tk.UsageError), match=r"model\.pt"), pytest.warns(tk.TorchkeepWarning):
        save_steps(tmp_path / "model.pt" / below, [1])
    assert (tmp_path / "model.pt").read_text() == "mine"
