"""Each example checks its own results."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def lines_of(capfd):
    def lines_of(name):
        runpy.run_path(str(ROOT / "examples" / f"plugin_{name}.py"), run_name="__main__")
        return capfd.readouterr().out.splitlines()

    return lines_of


def test_the_fast_tactic_that_is_right_wins(lines_of):
    with pytest.warns(UserWarning, match="tactic 3 .* is dropped"):
        assert "example::MovingSum: tactic 2" in lines_of("tactics")


def test_the_faster_layout_wins(lines_of):
    assert "example::BestClass: HWC" in lines_of("layouts")


def test_a_size_that_depends_on_data_survives_saving(lines_of):
    assert len(lines_of("data_dependent")) == 3


def test_a_native_plugin_runs_where_its_module_is_unknown(lines_of):
    assert "example::GatedNorm: native" in lines_of("native")


def test_the_manuals_plugin_works_in_both_of_its_forms(build, run):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)
    x, names = np.arange(6, dtype=np.float32).reshape(2, 3), {"__name__": "manual"}
    places = []
    for block in blocks:
        exec(block.replace("my::Pad", "test::op"), names)
        if "my::Pad" in block:
            engine = build(["a", "b"], attributes={"width": 2}, tune="quick")
            np.testing.assert_array_equal(run(engine, x), np.pad(x, [(0, 0), (0, 2)], "wrap"))
            places.append(engine.steps[0].where)
    assert places == ["host", "host", "native"]
