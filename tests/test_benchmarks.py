import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import chart
from benchmarks.report import Target

ROOT = Path(__file__).parent.parent


def bench(directory, *arguments):
    places = [f"--directory={directory}", f"--json={directory / 'bench.json'}"]
    command = [sys.executable, "-m", "benchmarks", "--tiny", *places, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_every_group_reports_its_samples_and_targets(tmp_path):
    done = bench(tmp_path, "--rounds=1")
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "bench.json").read_text())
    assert set(results["groups"]) >= {"save", "resume", "memory", "weights", "sharded", "scale", "s3", "lightning"}
    assert results["hardware"]["cores"] >= 1
    assert "torch" in results["versions"]
    tables = [table for name, group in results["groups"].items() if name != "scale" for table in group]
    assert sum(len(table["targets"]) for table in tables) >= 20
    for table in tables:
        times_each_of_twenty_saves = table in results["groups"]["unsaved"]
        assert {len(row["samples"]) for row in table["rows"]} == ({1, 19, 20} if times_each_of_twenty_saves else {1})
        for entry in table["rows"] + table["targets"]:
            assert f"| {entry['name']} |" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["bench.json"]
    chart.draw(results, tmp_path / "chart.svg")
    assert "dcp.async_save" in (tmp_path / "chart.svg").read_text()


@pytest.mark.slow
def test_no_simulated_size_on_rank_0_grows_faster_than_the_shards(tmp_path):
    done = bench(tmp_path, "scale")
    assert done.returncode == 0, done.stderr
    groups = json.loads((tmp_path / "bench.json").read_text())["groups"]
    assert list(groups) == ["scale"]
    tables = groups["scale"]
    files = next({row["name"]: row["median"] for row in t["rows"]} for t in tables if t["title"].endswith("files"))
    assert files["FSDP2, 16 ranks"] == 16 * 3 + 3 + 1  # data files and indexes of three entries, and the manifest
    sizes = [target for table in tables if table["unit"] != "ms" for target in table["targets"]]
    assert len(sizes) >= 8
    assert [target["name"] for target in sizes if not target["met"]] == []


def test_a_target_is_met_only_on_its_own_side_of_the_limit():
    assert [Target("floor", value, at_most=1.3).met for value in (1.2, 1.3, 1.4)] == [True, True, False]
    assert [Target("peer", value, at_least=7).met for value in (6, 7, 8)] == [False, True, True]
