"""pytest-xdist runs nothing unless all its workers collect the same tests, in the same order."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
def test_every_worker_collects_the_same_tests_on_a_gpu():
    def collected(seed):
        command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-p", "no:cacheprovider"]
        environment = os.environ | {"PYTHONHASHSEED": seed}
        output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment, text=True)
        return [line for line in output.splitlines() if "::" in line]

    assert collected("1") == collected("2") != []
