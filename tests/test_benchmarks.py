import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import chart
from benchmarks.groups import scale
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
def test_more_simulated_layers_add_no_bytes_for_each_rank(tmp_path):
    def costs(ranks, depth):
        job = scale.Job("FSDP2", replace(scale.TINY, depth=depth), ranks, shards=ranks)
        return scale.simulate(job, tmp_path / "simulated")

    few, many = [costs(4, depth) for depth in (1, 6)], [costs(16, depth) for depth in (1, 6)]
    for measure in (scale.PLAN_BYTES, scale.SAVE_BYTES, scale.INDEXES):
        assert many[1][measure] - many[0][measure] == pytest.approx(few[1][measure] - few[0][measure], rel=0.05)
    # Its own shards of the model and of the optimizer, and rank 0's file for the optimizer's step counts.
    assert many[1][scale.OPENED] == 3


def test_a_target_is_met_only_on_its_own_side_of_the_limit():
    assert [Target("floor", value, at_most=1.3).met for value in (1.2, 1.3, 1.4)] == [True, True, False]
    assert [Target("peer", value, at_least=7).met for value in (6, 7, 8)] == [False, True, True]
