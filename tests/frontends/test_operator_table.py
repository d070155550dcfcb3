import re
import runpy
from pathlib import Path

import onnx

from planish.frontends.onnx.registry import CONVERTERS

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operator_table.py"))


def test_the_page_is_current():
    written, advice = TOOL["PAGE"].read_text().partition(TOOL["MARK"])[2], "run python tools/operator_table.py"
    if f"made with onnx {onnx.__version__}." in written:
        assert written == TOOL["tables"](), advice
    # Another onnx has other operators, opsets and bodies, but the converters are ours.
    assert set(re.findall(r"^\| (\w+) \|.*\| converter", written, re.M)) == {name for _, name in CONVERTERS}, advice
