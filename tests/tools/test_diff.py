import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.cli.commands import torchkeep
from tests.processes import in_new_process
from tests.ranks import on_ranks
from tests.runs import save_once
from torchkeep.tools.comparing import differences


def varied(n):
    return {
        "dense": torch.tensor([1.0, n, torch.nan]),
        "transposed": (torch.arange(6.0).view(2, 3) * n).t(),
        "eight_bits": torch.tensor([n, 2.0]).to(torch.float8_e4m3fn),
        "sparse": (torch.eye(3) * n).to_sparse(),
        "array": np.arange(5000) * n,
        "words": np.array(["a", str(n)]),
        "scalar": np.float32(n),
        "history": [float("nan"), 1, 2, 3, n],
        "seen": {n, 7},
        "raw": bytes([n]) * 100_000,
    }


def test_every_kind_of_value_is_compared_across_formats(tmp_path):
    tk.save(tmp_path / "a", {"x": varied(1)})
    tk.save(tmp_path / "b", {"x": varied(3)})
    torch.save({"x": varied(1)}, tmp_path / "a.pt")
    assert differences(tmp_path / "a", tmp_path / "a.pt") == []
    found = differences(tmp_path / "a.pt", tmp_path / "b")
    assert [(one.entry, one.name) for one in found] == [("x", f"x.{name}") for name in varied(1)]
    assert torchkeep("inspect", tmp_path / "a", "--stats").status == 0


def test_each_difference_has_its_kind_and_a_larger_change_a_longer_bar(tmp_path):
    ones = torch.ones(4)
    a = {"gone": ones, "shape": ones, "dtype": ones, "bit": ones, "lot": ones, "zero": 0 * ones, "lr": 0.1}
    b = {"shape": ones[:2], "dtype": ones.half(), "bit": ones.nextafter(2 * ones), "lot": 2 * ones, "zero": -0.0 * ones}
    paths = tmp_path / "a.pt", tmp_path / "b.pt"
    torch.save(a, paths[0])
    torch.save({**b, "lr": 0.2, "new": 1}, paths[1])
    found = {one["name"]: one for one in torchkeep("diff", *paths, "--json").json["differences"]}
    assert [one["kind"] for one in found.values()] == ["removed", "shape", "dtype", *["values"] * 3, "value", "added"]
    assert (found["lot"]["change"], found["lr"]["detail"]) == (0.5, "0.1 -> 0.2")
    shown = torchkeep("diff", *paths)
    bars = {line.split()[0]: line.count("█") for line in shown.out.splitlines() if line}
    assert shown.status == 1
    assert 0 < bars["bit"] < bars["lot"]
    assert torchkeep("diff", paths[0], paths[0]).status == 0


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "module.", "module._orig_mod."])
@pytest.mark.parametrize("entry", ["", "model"])
def test_what_wrappers_add_to_names_is_no_difference(tmp_path, wrapper, entry):
    plain = {"head.weight": torch.ones(2, 2), "head.bias": torch.ones(2)}
    wrapped = {f"{wrapper}head.weight": torch.ones(2, 2), f"{wrapper}head.bias": torch.zeros(2)}
    for name, weights in (("a.pt", wrapped), ("b.pt", plain)):
        torch.save({entry: weights, "epoch": 3} if entry else weights, tmp_path / name)
    [found] = differences(tmp_path / "a.pt", tmp_path / "b.pt")
    assert (found.name, found.kind) == (f"{entry}.head.bias".lstrip("."), "values")


def test_a_child_called_module_is_not_mixed_up_with_its_parent(tmp_path):
    torch.save({"weight": torch.ones(2), "module.weight": torch.zeros(2)}, tmp_path / "a.pt")
    torch.save({"weight": torch.ones(2)}, tmp_path / "b.pt")
    [found] = differences(tmp_path / "a.pt", tmp_path / "b.pt")
    assert (found.name, found.kind) == ("module.weight", "removed")


def test_two_runs_that_differ_only_in_an_unseeded_generator_are_told_so(tmp_path):
    model = nn.Linear(2, 2)
    for name in "ab":
        random.seed(name)
        save_once(tmp_path / name, {"model": model})
    shown = torchkeep("diff", tmp_path / "a", tmp_path / "b").out
    assert "2,500 bytes, with other contents" in shown
    assert "Only the random state differs" in shown


def test_configs_are_compared(tmp_path):
    model = nn.Linear(2, 2)
    for name, rate in (("a", 0.1), ("b", 0.2)):
        with tk.Checkpointer(tmp_path / name, {"model": model}, config={"lr": rate, "depth": 2}) as checkpointer:
            checkpointer.save(1)
    found = torchkeep("diff", f"{tmp_path / 'a'}@last", tmp_path / "b", "--json").json["differences"]
    assert [(one["name"], one["detail"]) for one in found] == [("(config).lr", "0.1 -> 0.2")]


def test_a_pickled_optimizer_whose_keys_are_tensors_equals_itself(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save({"model": model, "optimizer": optimizer}, tmp_path / "a.pt")
    assert differences(tmp_path / "a.pt", tmp_path / "a.pt") == []


def save_twice(folder):
    rank = torch.distributed.get_rank()
    for name, seed in (("a", rank), ("b", 5 * rank)):
        with tk.Checkpointer(folder / name, {"generator": torch.Generator().manual_seed(seed)}) as checkpointer:
            checkpointer.save(1)


@pytest.mark.slow
def test_what_each_rank_saved_is_compared(tmp_path):
    on_ranks(2, save_twice, tmp_path)
    assert {(one.entry, one.ranks) for one in differences(tmp_path / "a", tmp_path / "b")} == {("generator", (1,))}


def statuses_and_peak(a, b):
    from benchmarks.groups.memory import watch_peak

    rise = watch_peak()
    commands = ("diff", a, b), ("verify", a), ("verify", b), ("inspect", b, "--stats")
    return [torchkeep(*words).status for words in commands], rise()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from Linux's /proc")
def test_large_checkpoints_are_streamed(tmp_path):
    state = {str(layer): torch.full((2_000_000,), float(layer)) for layer in range(50)}
    tk.save(tmp_path / "a", state)
    state["7"] += 1
    torch.save(state, tmp_path / "b")
    statuses, peak = in_new_process(statuses_and_peak, tmp_path / "a", tmp_path / "b")
    assert statuses == [1, 0, 0, 0]
    assert peak < 256 << 20
