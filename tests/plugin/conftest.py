import numpy as np
import onnx
import pytest
from onnx import helper

import planish
from planish.ops.plugins import PLUGINS


@pytest.fixture(autouse=True)
def _own_registry():
    before = dict(PLUGINS)
    yield
    PLUGINS.clear()
    PLUGINS.update(before)


def _model_of(nodes, inputs, outputs, initializers=()):
    """`inputs` has a shape for each name, or a dtype and a shape."""
    typed = {name: form if isinstance(form, tuple) else (np.float32, form) for name, form in inputs.items()}
    graph = helper.make_graph(
        nodes,
        "graph",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(np.dtype(t)), s)
            for n, (t, s) in typed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in dict(initializers).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("test", 1)])


@pytest.fixture
def model_of():
    return _model_of


@pytest.fixture
def build():
    """An engine of one node of "test::op", with the inputs x0, x1, ... and the outputs y0, y1, ..."""

    def build(*forms, outputs=1, attributes=None, **options):
        inputs, names = {f"x{i}": form for i, form in enumerate(forms)}, [f"y{i}" for i in range(outputs)]
        node = helper.make_node("op", list(inputs), names, "the_node", domain="test", **attributes or {})
        return planish.compile(_model_of([node], inputs, names), **{"tune": "off", **options})

    return build


@pytest.fixture
def run():
    def run(engine, *arrays):
        outputs = list(engine.run({f"x{i}": array for i, array in enumerate(arrays)}).values())
        return outputs if len(outputs) > 1 else outputs[0]

    return run
