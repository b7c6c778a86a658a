"""Runs the cases of this folder. They share one process of their own, since the simulated device cannot be removed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent


@pytest.mark.timeout(900)
def test_the_cuda_path_works_on_the_simulated_device(tmp_path):
    if torch.backends.cuda.is_built() or sys.platform != "linux":
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the simulated device needs Linux's CPU build of torch")
    command = [sys.executable, "-m", "tests.support.simulated_cuda", FOLDER, f"--basetemp={tmp_path}", "-q"]
    cases = subprocess.run([*command, "-p", "no:cacheprovider"], cwd=FOLDER.parents[1], capture_output=True, text=True)
    if cases.returncode:
        pytest.fail(cases.stdout + cases.stderr, pytrace=False)
