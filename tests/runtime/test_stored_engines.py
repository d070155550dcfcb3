"""Engines that earlier releases saved, by tools/store_engines.py. They are never made again."""

from pathlib import Path

import numpy as np
import pytest

import planish
from planish.runtime.engine_file import FORMAT

STORED = Path(__file__).parent / "stored"


def test_every_format_has_engines():
    assert {path.parent.name for path in STORED.glob("*/*.engine")} == {f"format{n + 1}" for n in range(FORMAT)}


@pytest.mark.filterwarnings("ignore:this engine was built")
@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.engine")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_it_opens_and_gives_its_results(path):
    engine = planish.load(path)
    feed, results = (dict(np.load(path.with_suffix(f".{part}.npz"))) for part in ("feed", "results"))
    feed |= {port.name: list(feed[port.name]) for port in engine.inputs if port.kind == "sequence"}
    outputs = engine.run(feed)
    assert list(outputs) == list(results)
    for name, want in results.items():
        np.testing.assert_allclose(outputs[name], want, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)
