import json

import numpy as np
import pytest

import jaxml
from benchmarks import datasets, floors, gpu_check, growth, race, report, workloads
from benchmarks.worker import Failed, Worker, alone


def test_a_race_reports_equal_work_and_writes_its_table(tmp_path, monkeypatch):
    small = workloads._regression(
        "small", lambda: datasets.correlated(300, 4), (("scikit-learn", "lbfgs"),), 3, floor=floors.gradients
    )
    monkeypatch.setitem(workloads.WORKLOADS, "logistic", small)
    monkeypatch.setattr(race, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(floors, "ceilings", lambda device: {"flops": 1e9, "bytes": 100})
    row = json.loads(json.dumps(race.race("logistic", "cpu", repeats=2)))
    for entry in row["jaxml"][0], row["jit"], report.fastest(row):
        assert abs(entry["gap"]) <= 1e-5
        assert len(entry["times"]) == 2
    assert row["floor"] == 300 * 4 * 4 * (row["jaxml"][0]["steps"] + 1) / 100 > 0

    results, page = ({"device": "cpu", "machine": "a machine", "workloads": {"logistic": row}}, tmp_path / "speed.md")
    page.write_text("# Speed\n")
    for _ in range(2):
        report.write(results, tmp_path)
    assert page.read_text(encoding="utf-8").count("| small |") == 2
    assert (tmp_path / "speed-cpu.png").read_bytes().startswith(b"\x89PNG")
    row["jaxml"][0]["gap"] = 1.0
    assert report.marked(report.speedup(row)) == "**short of the objective**"


def test_a_speedup_is_over_whichever_peer_that_raced_is_quickest_by_that_measure():
    peers = [
        {"first": 3.0, "median": 1.0, "gap": 1e-4},
        {"first": 2.0, "median": 1.5, "gap": 0.0},
        {"note": "misses the objective"},
    ]
    row = {"within": 1e-5, "jaxml": [{"first": 4.0, "median": 0.5, "gap": 0.0}], "peers": peers}
    assert (report.speedup(row, of="first"), report.speedup(row)) == (0.5, 2)
    assert np.isnan(report.speedup(row | {"peers": peers[2:]}))


@pytest.mark.parametrize("name", gpu_check.IN_TORCH)
def test_plain_pytorch_reaches_the_objective_of_jaxml(name):
    pytest.importorskip("torch")
    workload = workloads.WORKLOADS[name]
    data = workload.data.make(3000)
    expected = workload.objective(workload.contender("jaxml", data)(), data)
    assert workload.objective(gpu_check.in_torch(name, data, "cpu")(), data) == pytest.approx(expected, rel=1e-3)


def test_growth_covers_every_model_and_measures_one():
    models = {name for name in jaxml.__all__ if hasattr(getattr(jaxml, name), "fit")}
    assert {name.split(",")[0] for name in growth.MODELS} == models
    run = alone(jaxml.naive_bayes.fit, datasets.documents(300, 50), warm=1)
    assert (run.steps, run.peak_mb > run.data_mb > 0) == (0, True)


def test_a_contender_that_cannot_run_says_why(tmp_path):
    with Worker("logistic", "scikit-learn", tmp_path, "cpu") as worker, pytest.raises(Failed, match=r"data\.npz"):
        worker.run({})
