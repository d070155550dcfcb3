"""The cases on a real Ray get a process of their own.

So they share one cluster however the tests are spread, and Ray's threads and signal handlers meet no other test.
"""

import subprocess
import sys
from pathlib import Path


def test_on_a_local_ray(tmp_path):
    cases = Path(__file__).with_name("cluster_cases.py")
    options = ["--basetemp", tmp_path / "cases", "-p", "no:cacheprovider", "--tb=short", "--disable-warnings"]
    # Ray's processes end with their driver, also if that is killed for being late.
    with (tmp_path / "log").open("w") as log:
        run = subprocess.run([sys.executable, "-m", "pytest", cases, *options], stdout=log, stderr=log, timeout=900)
    assert run.returncode == 0, (tmp_path / "log").read_text()[-20000:]
