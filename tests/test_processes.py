"""Rows in two real processes, of one device and of two, which meet on the loopback address."""

import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

from jaxml import softmax
from tests import two_processes
from tests.support import assert_close, classification


def launch(job, folder):
    """The exit codes of both processes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.two_processes", job, str(port)]
    processes = [subprocess.Popen([*command, str(i), folder / str(i)], cwd=Path(__file__).parents[1]) for i in (0, 1)]
    try:
        return [process.wait(200) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_unequal_shares_give_the_fit_of_all_the_rows(tmp_path):
    assert launch("fit", tmp_path) == [0, 0]
    first, second = (pickle.loads((tmp_path / name).read_bytes()) for name in "01")
    expected = two_processes.fits(slice(None), lambda *arrays: arrays)
    expected["numbers"].append(softmax.fit(*classification(99, 3, 3)).params)
    assert first["classes"].tolist() == second["classes"].tolist() == ["a", "b", "c"]
    assert_close(first["numbers"], second["numbers"], 0)
    assert_close(first["numbers"], expected["numbers"], 1e-3)
    assert_close(np.concatenate([first["own"], second["own"]]), expected["own"], 1e-4)
    assert second["users"].tolist() == expected["users"].tolist()
    assert "user 0 and item 0 is rated in more than one process" in first["repeat"]
    assert second["error"].startswith("X holds NaN (a missing value) in row 3, column 1")
    assert first["error"] == f"In process 1: {second['error']}"


def test_when_one_process_dies_the_other_ends_with_an_error(tmp_path):
    survivor, dead = launch("die", tmp_path)
    assert dead == 9
    assert survivor != 0
    assert not list(tmp_path.iterdir())
