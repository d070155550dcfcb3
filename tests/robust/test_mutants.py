"""A few seeds of mutants.py, or with PLANISH_MUTANTS=N so many of each kind."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

QUICK = {"models": 40, "engines": 40, "operators": 0}


@pytest.mark.parametrize("kind", [kind for kind, count in QUICK.items() if count or "PLANISH_MUTANTS" in os.environ])
def test_each_ends_in_a_right_answer_or_a_refusal(kind):
    count = os.environ.get("PLANISH_MUTANTS", str(QUICK[kind]))
    command = [sys.executable, Path(__file__).with_name("mutants.py"), kind, "0", count]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
