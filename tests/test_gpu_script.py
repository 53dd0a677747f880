"""`benchmarks/gpu.py` isolates failing checks, and runs with few packages installed."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
BLOCKED_MODULES = ("av", "diffusers", "ftfy", "tyro", "huggingface_hub.file_download")


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


def test_checks_continue_after_error_crash_or_timeout(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from suite.check_runner import Check, run_checks

    def run_and_read(*functions, seconds=100, timeout=100):
        run_checks(
            [Check("Table", "name", function) for function in functions], tmp_path, time.time() + seconds, timeout
        )
        return [(row["status"], row["note"], row["figures"]) for row in read_results(tmp_path)]

    assert run_and_read(partial(next, iter([])), partial(os._exit, 3), partial(dict, speed=2.5)) == [
        ("failed", "StopIteration: ", {}),
        ("failed", "the worker process exited with code 3", {}),
        ("passed", "", {"speed": 2.5}),
    ]
    assert "Traceback" in (tmp_path / "results.md").read_text()
    hang = partial(time.sleep, 1000)
    assert run_and_read(hang, timeout=0.1) == [("failed", "no result after 0.1 s", {})]
    assert run_and_read(hang, dict, seconds=1.1) == [("skipped", "out of time", {})] * 2


def test_script_runs_without_optional_packages_or_downloads(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({BLOCKED_MODULES})")
    path = os.pathsep.join([str(tmp_path), str(BENCHMARKS.parent / "src")])
    names = ["tiny release, reconstruct, bfloat16", "release, bfloat16, plain, 16 GB", "Wan"]
    command = [sys.executable, BENCHMARKS / "gpu.py", tmp_path, "--device", "cpu", "--only", *names]

    subprocess.run(command, env=os.environ | {"PYTHONPATH": path, "HF_HOME": str(tmp_path)}, check=True)

    results = read_results(tmp_path)
    assert [row["status"] for row in results] == ["passed", "passed", "skipped"]
    assert 0 < results[0]["figures"]["depth (%)"] < 2
