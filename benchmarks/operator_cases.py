"""The cases of operators.py, by family, at sizes that models have."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ML, OPSET = "ai.onnx.ml", 21
MAP, SMALL_MAP, PICTURE = (1, 64, 56, 56), (1, 512, 7, 7), (1, 3, 480, 640)
TOKENS, TOKEN, HIDDEN, SCORES = (1, 128, 768), (1, 1, 768), (1, 128, 3072), (1, 12, 128, 128)


@dataclass(frozen=True)
class Case:
    label: str
    model: onnx.ModelProto
    feed: dict[str, np.ndarray]
    tolerance: float = 1e-4
    rounds: bool = False  # to integers, of which the tolerated share may then differ
    is_random: bool = False  # then only the mean and the deviation must agree


@dataclass(frozen=True)
class Fixed:
    """An operand that the model holds. Lists and numbers are held too, and arrays are fed."""

    array: np.ndarray


FAMILIES: dict[str, Callable[[], Iterator[Case]]] = {}
# Branches hang on the data in these, and a processor would learn the paths of a single feed by heart.
BRANCHING = {"arg-reductions", "top-k", "suppression", "selections", "text", "classical"}
rng = np.random.default_rng()


def family(cases: Callable[[], Iterator[Case]]) -> None:
    FAMILIES[cases.__name__.replace("_", "-")] = cases


def cases_of(name: str, open_sizes: bool = False) -> Iterator[tuple[Case, list[dict[str, np.ndarray]]]]:
    """Give each case of a family with its feeds, which are the same whatever ran before."""
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
    for drawn in zip(*(FAMILIES[name]() for _ in range(8 if name in BRANCHING else 1))):
        for size in (size for x in drawn[0].model.graph.input for size in x.type.tensor_type.shape.dim):
            if open_sizes and size.dim_value > 4:
                size.dim_param = f"n{size.dim_value}"
        yield drawn[0], [case.feed for case in drawn]


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def between(low, high, *shape):
    return rng.uniform(low, high, shape).astype(np.float32)


def below(high, *shape, dtype=np.int64):
    return rng.integers(high, size=shape).astype(dtype)


def flags(*shape, share=0.5):
    return rng.random(shape) < share


def weights(*shape):
    return Fixed(normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5))


def boxes(count, side, objects=50):
    """Corners that crowd around some objects, as a detector's do."""
    near = rng.integers(objects, size=count)
    centres, halves = between(0.2, 0.8, objects, 2)[near], between(0.02, 0.2, objects, 2)[near]
    return (np.hstack([centres - halves, centres + halves]) + np.tile(halves, 2) * normal(count, 4) / 5) * side


def words(count, *shape):
    """Some of so many words, the first ones most often."""
    return vocabulary(count)[(count ** rng.random(shape)).astype(int) - 1]


def vocabulary(count):
    return np.array([f"Word{number}" for number in range(count)], object)


def model_of(graph: onnx.GraphProto, opset: int = OPSET) -> onnx.ModelProto:
    opsets = [helper.make_opsetid(*each) for each in (("", opset), (ML, 3), ("com.microsoft", 1))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def port(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def node(operator, *operands, outputs=1, domain="", opset=OPSET, **attributes) -> Case:
    names, feed, held, shown = [], {}, [], []
    for number, x in enumerate(operands):
        names.append("" if x is None else f"x{number}")
        if isinstance(x, np.ndarray):
            feed[names[-1]] = x
        elif x is not None:
            array = x.array if isinstance(x, Fixed) else np.array(x)
            is_double = array.dtype == np.float64 and not isinstance(x, Fixed)
            held.append(numpy_helper.from_array(array.astype(np.float32) if is_double else array, names[-1]))
        if isinstance(array := x.array if isinstance(x, Fixed) else x, np.ndarray):
            kind = {"float32": "", "object": "string "}.get(array.dtype.name, f"{array.dtype.name} ")
            shown += [kind + "x".join(map(str, array.shape))] * (array.ndim > 0)
        elif x is not None:
            shown.append(str(x))
    shown += [f"{name}={value}" for name, value in attributes.items() if len(str(value)) < 20]
    results = [f"y{number}" for number in range(outputs)]
    nodes = [helper.make_node(operator, names, results, domain=domain, **attributes)]
    ports = [port(*each) for each in feed.items()], [onnx.ValueInfoProto(name=name) for name in results]
    graph = helper.make_graph(nodes, operator, *ports, held)
    return Case(f"{operator}({', '.join(shown[:6])})", model_of(graph, opset), feed)


def program(label: str, text: str, **operands) -> Case:
    """Nodes in ONNX's syntax, which make `y`."""
    graph = onnx.parser.parse_graph(f"program () => (y) {{ {text} }}")
    feed = {name: x for name, x in operands.items() if not isinstance(x, Fixed)}
    graph.input.extend(port(*each) for each in feed.items())
    graph.initializer.extend(numpy_helper.from_array(x.array, name) for name, x in operands.items() if name not in feed)
    return Case(label, model_of(graph), feed)


@family
def arithmetic():
    for operator in ("Add", "Mul", "Div", "Max"):
        yield node(operator, normal(*MAP), normal(*MAP))
    yield node("Add", normal(*TOKEN), normal(*TOKEN))
    yield node("Add", normal(*HIDDEN), weights(3072))
    yield node("Add", normal(4, 64, 160, 160), normal(4, 64, 160, 160))
    yield node("Mul", normal(*SMALL_MAP), normal(1, 512, 1, 1))
    yield node("Sub", normal(1, 480, 640, 3), weights(3))
    yield node("Sub", normal(1000, 1, 2), normal(1, 100, 2))
    yield node("Sum", *(normal(*TOKENS) for _ in range(4)))
    yield node("Add", normal(*TOKENS, dtype=np.float16), normal(*TOKENS, dtype=np.float16))
    yield node("Mul", normal(*TOKENS, dtype=np.float64), normal(*TOKENS, dtype=np.float64))
    for operator in ("Mul", "Div", "Mod"):
        yield node(operator, below(10**6, 128, 512), below(999, 128, 512) + 1)
    yield node("Div", below(10**6, 128, 512), 80)
    yield node("Mod", normal(*TOKENS) * 100, between(1, 7, *TOKENS), fmod=1)
    for operator in ("Neg", "Abs", "Sign", "Floor", "Round", "Reciprocal", "Sqrt"):
        yield node(operator, between(0.1, 9, *TOKENS))


@family
def activations():
    names = "Relu LeakyRelu Sigmoid HardSigmoid HardSwish Tanh Gelu Elu Selu Celu Softplus Softsign Mish"
    for operator in names.split():
        yield node(operator, normal(*MAP))
    yield node("Gelu", normal(*HIDDEN), approximate="tanh")
    yield node("Sigmoid", normal(*TOKEN))
    yield node("Clip", normal(*MAP), 0.0, 6.0)
    yield node("PRelu", normal(*MAP), weights(64, 1, 1))


@family
def transcendental():
    for operator in ("Exp", "Erf", "Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Asinh"):
        yield node(operator, normal(*TOKENS) * 3)
    for operator in ("Log", "Asin", "Acos", "Atanh"):
        yield node(operator, between(0.01, 0.99, *TOKENS))
    yield node("Acosh", between(1, 9, *TOKENS))
    yield node("Sin", between(0, 4096, 1, 4096, 64))
    yield node("Cos", between(0, 4096, 1, 1, 64))
    for operator in ("Exp", "Log", "Sin", "Tanh"):
        yield node(operator, between(0.1, 9, 128, 256).astype(np.float64))
    for exponent in (2.0, 3.0, 0.3, between(-2, 2, *TOKENS)):
        yield node("Pow", between(0.1, 9, *TOKENS), exponent)
    yield node("Pow", below(100, 128, 512), 2)


@family
def casts():
    for source, target in [
        ("float32", "float16"), ("float16", "float32"), ("float32", "int64"), ("int64", "float32"),
        ("float32", "int32"), ("int64", "int32"), ("uint8", "float32"), ("float32", "uint8"), ("bool", "float32"),
        ("int64", "bool"), ("float64", "float32"),
    ]:  # fmt: skip
        case = node("Cast", below(200, *MAP, dtype=source), to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))
        yield replace(case, label=f"Cast({source} to {target})")
    yield node("Cast", below(2, 1, 128), to=TensorProto.FLOAT)


@family
def logic():
    yield node("Greater", normal(*MAP), 0.5)
    yield node("LessOrEqual", normal(*MAP), normal(*MAP))
    yield node("Equal", below(9, 8, 512), 0)
    yield node("Less", below(512, 512, 1), below(512, 1, 512))
    for operator in ("And", "Xor"):
        yield node(operator, flags(512, 512), flags(512, 512))
    yield node("Not", flags(512, 512))
    yield node("IsNaN", normal(*SCORES))
    yield node("IsInf", normal(*SCORES))
    yield node("Where", flags(1, 1, 128, 128), normal(*SCORES), -1e4)
    yield node("Where", flags(*MAP), normal(*MAP), normal(*MAP))
    yield node("BitwiseAnd", below(255, 512, 512, dtype=np.uint8), np.uint8(15))
    yield node("BitShift", below(255, 512, 512, dtype=np.uint8), np.uint8(4), direction="RIGHT")
    yield node("Trilu", normal(512, 512), upper=0)


@family
def reductions():
    for operator in ("ReduceSum", "ReduceMax"):
        for shape, axes in [(TOKENS, [2]), (TOKENS, [1]), (MAP, [1]), (MAP, [0, 1, 2, 3]), ((8400, 4), [1])]:
            yield node(operator, normal(*shape), axes)
    for shape, axes in [(TOKEN, [2]), (SMALL_MAP, [2, 3]), ((8, 64, 56, 56), [0, 2, 3]), ((100_000, 3), [0])]:
        yield node("ReduceMean", normal(*shape), axes)
    yield node("ReduceSum", normal(4096, 1024), [0])
    yield node("ReduceMax", normal(1, 8400, 80), [2])
    yield node("ReduceSum", below(2, 32, 512), [1])
    for operator in ("ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp"):
        yield node(operator, between(0.9, 1.1, *TOKENS), [2])


@family
def arg_reductions():
    for shape, axis in [((1, 50257), 1), ((64, 1000), 1), ((1, 21, 256, 256), 1), ((8400, 80), 1), ((10_000, 3), 1)]:
        yield node("ArgMax", normal(*shape), axis=axis)
    yield node("ArgMin", normal(1024, 512), axis=0)
    yield node("ArgMax", below(49408, 8, 77, dtype=np.int32), axis=1, select_last_index=1)
    yield node("Hardmax", normal(64, 1000))


@family
def softmax():
    for shape, axis in [
        (SCORES, 3), ((1, 1000), 1), ((1, 151936), 1), ((64, 3, 49, 49), 3), ((1, 21, 128, 128), 1), ((8732, 2), 1),
        ((1, 16, 4, 8400), 1),
    ]:  # fmt: skip
        yield node("Softmax", normal(*shape), axis=axis)
    yield node("LogSoftmax", normal(200, 5000))
    yield node("LogSoftmax", normal(500, 32))
    yield node("SoftmaxCrossEntropyLoss", normal(64, 1000), below(1000, 64))


@family
def norms():
    for shape in (TOKENS, TOKEN, (1, 3136, 96)):
        yield node("LayerNormalization", normal(*shape), weights(shape[-1]), weights(shape[-1]))
    yield node("RMSNormalization", normal(1, 128, 2048), weights(2048), opset=23)
    yield node("GroupNormalization", normal(1, 320, 64, 64), weights(320), weights(320), num_groups=32)
    for shape in (MAP, (1, 512, 200)):
        yield node("InstanceNormalization", normal(*shape), weights(shape[1]), weights(shape[1]))
    for shape in (MAP, SMALL_MAP):
        yield node("BatchNormalization", normal(*shape), *(Fixed(between(1, 2, shape[1])) for _ in range(4)))
    yield node("LRN", normal(*MAP), size=5)
    yield node("LpNormalization", normal(32, 768))
    yield node("LpNormalization", normal(*MAP), axis=1, p=1)
    yield node("MeanVarianceNormalization", normal(*MAP))


@family
def scans():
    yield node("CumSum", below(2, 8, 512), 1)
    yield node("CumSum", normal(1, 50257), 1)
    yield node("CumSum", normal(256, 1024), 1)
    yield node("CumSum", normal(256, 1024), 0)
    yield node("CumSum", normal(1, 24000, 9), 1)
    yield node("CumSum", normal(64, 256), 1, exclusive=1, reverse=1)


@family
def products():
    for rows, depth, columns in [(128, 768, 768), (1, 2048, 1000), (7, 333, 129), (10_000, 30, 1), (4096, 3, 3)]:
        yield node("MatMul", normal(rows, depth), weights(depth, columns))
    for a, b in [
        ((12, 128, 64), (12, 64, 128)), ((192, 49, 32), (192, 32, 49)), ((1000, 4, 4), (1000, 4, 4)),
        ((12, 1, 64), (12, 64, 512)), ((1, 1024), (1024, 1024)), ((1024, 1024), (1024,)), ((32, 8192), (8192, 32)),
    ]:  # fmt: skip
        yield node("MatMul", normal(*a), normal(*b))
    yield node("MatMul", normal(128, 256, dtype=np.float64), normal(256, 256, dtype=np.float64))
    yield node("Gemm", normal(32, 512), weights(1000, 512), weights(1000), transB=1)
    yield node("Gemm", normal(300, 100), normal(300, 200), transA=1, alpha=0.5)
    yield node("Gemm", normal(1, 384), normal(5000, 384), transB=1)
    yield node("Einsum", normal(1, 100, 256), normal(1, 256, 64, 64), equation="bqc,bchw->bqhw")
    yield node("Einsum", normal(12, 14, 14, 64), normal(14, 14, 64), equation="bhwc,hkc->bhwk")
    yield node("Einsum", normal(2048), normal(64), equation="i,j->ij")
    yield node("Einsum", normal(512, 384), normal(512, 384), equation="bd,bd->b")
    yield node("Det", normal(1000, 3, 3))


@family
def attention():
    yield node("Attention", *(normal(1, 12, 128, 64) for _ in range(3)), opset=23)
    yield node("Attention", *(normal(1, 8, 512, 64) for _ in range(3)), is_causal=1, opset=23)
    yield node("Attention", normal(1, 16, 1, 64), normal(1, 4, 1024, 64), normal(1, 4, 1024, 64), opset=23)
    for pairs in (0, 1):
        tables = weights(2048, 32), weights(2048, 32)
        yield node("RotaryEmbedding", normal(1, 12, 128, 64), *tables, below(2048, 1, 128), interleaved=pairs, opset=23)


@family
def convolutions():
    for x, w, attributes in [
        (MAP, (64, 64, 3, 3), {}), (MAP, (256, 64, 1, 1), {}), (SMALL_MAP, (512, 512, 3, 3), {}),
        ((1, 3, 224, 224), (64, 3, 7, 7), {"strides": [2, 2]}), ((1, 128, 28, 28), (128, 4, 3, 3), {"group": 32}),
        ((1, 144, 56, 56), (144, 1, 3, 3), {"group": 144}), ((1, 384, 14, 14), (384, 1, 7, 7), {"group": 384}),
        ((1, 128, 33, 33), (128, 128, 3, 3), {"dilations": [6, 6]}), ((1, 32, 128, 128), (3, 32, 3, 3), {}),
        ((1, 1, 256, 256), (1, 1, 5, 5), {}), ((1, 128, 1000), (128, 128, 7), {"dilations": [3]}),
        ((1, 1, 16000), (512, 1, 10), {"strides": [5]}), ((1, 256, 500), (256, 1, 31), {"group": 256}),
        ((1, 16, 16, 32, 32), (32, 16, 3, 3, 3), {}),
    ]:  # fmt: skip
        yield node("Conv", normal(*x), weights(*w), weights(w[0]), **attributes, pads=halo(w))
    yield node("ConvTranspose", normal(1, 128, 28, 28), weights(128, 64, 2, 2), strides=[2, 2])
    yield node("ConvTranspose", normal(1, 64, 32, 32), weights(64, 32, 4, 4), strides=[2, 2], pads=[1] * 4)
    yield node("ConvTranspose", normal(1, 256, 100), weights(256, 128, 16), strides=[8], pads=[4, 4])
    yield node(
        "DeformConv", normal(1, 64, 28, 28), weights(64, 64, 3, 3), normal(1, 18, 28, 28), opset=22, pads=[1] * 4
    )
    yield node("Col2Im", normal(1, 288, 2916), [56, 56], [3, 3])


def halo(filters):
    return [size // 2 for size in filters[2:]] * 2


@family
def pools():
    yield node("MaxPool", normal(1, 64, 112, 112), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    yield node("MaxPool", normal(1, 256, 20, 20), kernel_shape=[5, 5], pads=[2] * 4)
    yield node("MaxPool", normal(1, 1, 480, 640), kernel_shape=[9, 9], pads=[4] * 4)
    yield node("MaxPool", normal(*MAP), kernel_shape=[2, 2], strides=[2, 2], outputs=2)
    yield node("MaxPool", normal(1, 128, 2000), kernel_shape=[3], strides=[3])
    yield node("MaxPool", normal(1, 16, 16, 32, 32), kernel_shape=[2] * 3, strides=[2] * 3)
    yield node("AveragePool", normal(*MAP), kernel_shape=[2, 2], strides=[2, 2])
    yield node("AveragePool", normal(1, 192, 35, 35), kernel_shape=[3, 3], pads=[1] * 4)
    yield node("LpPool", normal(*MAP), kernel_shape=[2, 2], strides=[2, 2])
    yield node("GlobalAveragePool", normal(1, 2048, 7, 7))
    yield node("GlobalAveragePool", normal(*MAP))
    yield node("GlobalMaxPool", normal(*MAP))
    places = np.arange(64 * 56 * 56).reshape(MAP)[..., ::2, ::2] + below(2, 1, 64, 28, 28)
    yield node("MaxUnpool", normal(1, 64, 28, 28), places, kernel_shape=[2, 2], strides=[2, 2])


@family
def resize():
    twice = [1.0, 1.0, 2.0, 2.0]
    floored = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    yield node("Resize", normal(1, 128, 40, 40), None, twice, mode="nearest", **floored)
    yield node("Resize", normal(*MAP), None, twice, mode="linear")
    yield node("Resize", normal(1, 21, 64, 64), None, None, [1, 21, 256, 256], mode="linear")
    for mode in ("nearest", "linear", "cubic"):
        yield node("Resize", normal(*PICTURE), None, None, [1, 3, 224, 224], mode=mode)
    yield node("Resize", normal(*PICTURE), None, None, [1, 3, 224, 224], mode="linear", antialias=1)
    yield node("Resize", normal(1, 480, 640, 3), None, None, [1, 224, 224, 3], mode="linear")
    yield node("Resize", normal(1, 192, 16, 16), None, None, [1, 192, 37, 37], mode="cubic")
    yield node("Resize", normal(1, 80, 500), None, [1.0, 1.0, 4.0], mode="nearest", **floored)
    yield node("Resize", normal(1, 8, 16, 32, 32), None, [*twice, 2.0], mode="linear")


@family
def grid_sample():
    yield node("GridSample", normal(*MAP), between(-1, 1, 1, 56, 56, 2))
    yield node("GridSample", normal(8, 32, 40, 40), between(-1.1, 1.1, 8, 300, 4, 2))
    yield node("GridSample", normal(1, 3, 256, 256), between(-1, 1, 1, 256, 256, 2), padding_mode="border")
    yield node("GridSample", normal(1000, 1, 32, 32), between(-1, 1, 1000, 9, 9, 2), align_corners=1)
    yield node("GridSample", normal(*MAP), between(-1, 1, 1, 56, 56, 2), mode="nearest")
    yield node("GridSample", normal(1, 3, 128, 128), normal(1, 128, 128, 2), mode="cubic", padding_mode="reflection")
    yield node("GridSample", normal(1, 8, 16, 32, 32), between(-1, 1, 1, 16, 32, 32, 3))
    yield node("AffineGrid", normal(1, 2, 3), [1, 3, 256, 256])


@family
def pad():
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield node("Pad", normal(*MAP), [0, 0, 1, 1] * 2, mode=mode)
    yield node("Pad", normal(1, 1, 160_000), [0, 0, 200] * 2, mode="reflect")
    yield node("Pad", normal(1, 56, 56, 96), [0, 0, 0, 0, 0, 7, 7, 0])
    yield node("Pad", normal(1, 256, 50), [0, 0, 2, 0, 0, 0])
    yield node("CenterCropPad", below(255, 256, 256, 3, dtype=np.uint8), [224, 224, 3])


@family
def tile():
    yield node("Tile", normal(1, 100, 256), [8, 1, 1])
    yield node("Tile", normal(1, 128, 64), [1, 1, 2])
    yield node("Tile", normal(8400, 1), [1, 4])
    yield node("Tile", normal(64, 3, 5), [2, 20, 20])
    yield node("Expand", normal(1, 4, 1, 512, 64), [1, 4, 4, 512, 64])
    yield node("Expand", flags(8, 1, 1, 256), [8, 1, 256, 256])
    yield node("Expand", below(99, 1, 300, 1), [1, 300, 256])
    yield node("ConstantOfShape", np.array([512, 512]))
    yield node("Range", *map(np.array, (0, 4096, 1)))


@family
def transposes():
    for shape, order in [
        ((1, 128, 12, 64), [0, 2, 1, 3]), ((1, 128, 12, 64), [0, 2, 3, 1]), (MAP, [0, 2, 3, 1]),
        ((1, 56, 56, 64), [0, 3, 1, 2]), ((1, 480, 640, 3), [0, 3, 1, 2]), (PICTURE, [0, 2, 3, 1]),
        ((1024, 1024), [1, 0]), ((1, 84, 8400), [0, 2, 1]), ((1, 8, 7, 8, 7, 96), [0, 1, 3, 2, 4, 5]),
        ((1, 2, 58, 28, 28), [0, 2, 1, 3, 4]), ((1, 80, 50), [0, 2, 1]),
    ]:  # fmt: skip
        yield node("Transpose", normal(*shape), perm=order)
    yield node("Transpose", below(255, 1, 480, 640, 3, dtype=np.uint8), perm=[0, 3, 1, 2])
    yield node("Transpose", normal(512, 512, dtype=np.float16))


@family
def shuffles():
    for mode in ("DCR", "CRD"):
        yield node("DepthToSpace", normal(*MAP), blocksize=2, mode=mode)
    yield node("DepthToSpace", normal(1, 48, 128, 128), blocksize=4, mode="CRD")
    yield node("SpaceToDepth", normal(*PICTURE), blocksize=2)
    yield node("SpaceToDepth", normal(*MAP), blocksize=2)
    yield node("ReverseSequence", normal(100, 16, 256), below(100, 16) + 1)


@family
def slices():
    yield node("Concat", normal(*MAP), normal(*MAP), axis=1)
    yield node("Concat", normal(1, 8, 1023, 64), normal(1, 8, 1, 64), axis=2)
    yield node("Concat", normal(1, 12, 128, 32), normal(1, 12, 128, 32), axis=3)
    yield node("Concat", *(normal(8400, 1) for _ in range(4)), axis=1)
    yield node("Concat", *(normal(32, 16) for _ in range(26)), axis=1)
    yield node("Split", normal(1, 128, 2304), axis=2, num_outputs=3, outputs=3)
    yield node("Split", normal(*MAP), axis=1, num_outputs=2, outputs=2)
    yield node("Split", normal(25200, 85), [2, 2, 81], axis=1, outputs=3)
    yield node("Slice", normal(*MAP), [4, 4], [52, 52], [2, 3])
    yield node("Slice", normal(*PICTURE), [0, 1], [480, 640], [2, 3], [2, 2])
    yield node("Slice", normal(1, 192, 500), [-1], [-501], [2], [-1])
    yield node("Slice", normal(*TOKENS), [0], [1], [1])
    yield node("Reshape", normal(*MAP), [1, 64, -1])


@family
def gathers():
    for count in (1, 512):
        yield node("Gather", weights(8000, 768), below(8000, 1, count))
    yield node("Gather", weights(100_000, 16), below(100_000, 256, 26))
    yield node("Gather", normal(50_000), below(50_000, 50_000))
    yield node("Gather", normal(8400, 4), below(8400, 1000))
    yield node("Gather", normal(512, 512), below(512, 256), axis=1)
    yield node("Gather", normal(8400, 85), 4, axis=1)
    yield node("GatherElements", normal(12, 128, 512), below(512, 12, 128, 128), axis=2)
    yield node("GatherElements", normal(1, 8400, 256), below(8400, 1, 300, 1).repeat(256, 2), axis=1)
    yield node("GatherND", normal(64, 64, 128), below(64, 2000, 2))
    yield node("GatherND", normal(512, 512), below(512, 20_000, 2))
    yield node("GatherND", normal(8, 512, 256), below(512, 8, 80, 1), batch_dims=1)


@family
def scatters():
    def distinct(high, rows, count):
        return rng.permuted(np.tile(np.arange(high), (rows, 1)), axis=1)[:, :count].copy()

    yield node("ScatterElements", normal(1, 50257), distinct(50257, 1, 200), normal(1, 200), axis=1)
    yield node("ScatterElements", normal(256, 1024), distinct(1024, 256, 256), normal(256, 256), axis=1)
    yield node("ScatterElements", normal(512, 64), distinct(64, 512, 2), normal(512, 2), axis=1)
    for reduction in ("add", "max"):
        edges = below(2708, 10_000, 1).repeat(64, 1)
        yield node("ScatterElements", normal(2708, 64), edges, normal(10_000, 64), reduction=reduction)
    yield node("ScatterElements", normal(1000), below(1000, 100_000), normal(100_000), reduction="add")
    yield node("ScatterND", normal(4096, 256), distinct(4096, 1, 512).T, normal(512, 256))
    yield node("ScatterND", normal(2708, 64), distinct(2708, 1, 2000).T, normal(2000, 64), reduction="add")
    yield node("ScatterND", normal(512, 512), np.argwhere(flags(512, 512, share=0.2))[:50_000], normal(50_000))
    corner = np.stack(np.indices((1, 3, 80, 80, 2)), -1)  # as an assignment to a slice is exported
    yield node("ScatterND", normal(1, 3, 80, 80, 85), Fixed(corner), normal(1, 3, 80, 80, 2))
    yield node("TensorScatter", normal(1, 8, 1024, 64), normal(1, 8, 1, 64), np.array([500]), opset=24)


@family
def one_hot():
    yield node("OneHot", below(1000, 256), 1000, [0.0, 1.0])
    yield node("OneHot", below(8, 4096, 2), 8, [0, 1])
    yield node("OneHot", below(21, 1, 128, 128), 21, [0.0, 1.0], axis=1)
    yield node("EyeLike", normal(256, 256))


@family
def top_k():
    for shape, count in [
        ((1, 1000), 5), ((1, 151936), 50), ((64, 1000), 1), ((512, 64), 8), ((1024, 1024), 20), ((1, 8400), 300),
        ((1, 182_400), 1000), ((16, 5000), 2500), ((1, 50257), 50257), ((256, 100), 100),
    ]:  # fmt: skip
        yield node("TopK", normal(*shape), [count], outputs=2)
    yield node("TopK", normal(1, 80, 4096), [3], axis=1, outputs=2)
    yield node("TopK", normal(1, 20_000), np.array([100]), largest=0, outputs=2)
    yield node("TopK", below(10**6, 1, 10_000), [1000], outputs=2)


@family
def suppression():
    for count, classes, most, least in [
        (8400, 80, 100, 0.25), (8400, 1, 300, 0.001), (1000, 1, 1000, None), (5000, 1, 2000, None),
        (1917, 90, 100, 0.01), (100, 1, 20, 0.05),
    ]:  # fmt: skip
        scores = between(0, 1, 1, classes, count) ** (8 if classes == 1 else 400)
        yield node("NonMaxSuppression", boxes(count, 640)[None], scores, [most], [0.5], least and [least])


@family
def regions():
    for channels, count, side, ratio, mode in [
        (256, 100, 7, 2, "avg"), (256, 20, 14, 0, "avg"), (64, 300, 7, 0, "avg"), (256, 2, 7, 2, "avg"),
        (3, 8, 112, 1, "avg"), (64, 100, 7, 2, "max"),
    ]:  # fmt: skip
        x, shape = normal(1, channels, 100, 100), {"output_height": side, "output_width": side}
        yield node("RoiAlign", x, boxes(count, 100), below(1, count), sampling_ratio=ratio, mode=mode, **shape)
    numbered = np.hstack([np.zeros((100, 1), np.float32), boxes(100, 40)])
    yield node("MaxRoiPool", normal(1, 256, 40, 40), numbered, pooled_shape=[7, 7])


@family
def selections():
    yield node("NonZero", flags(8400, share=0.02))
    yield node("NonZero", flags(512, 512, share=0.1))
    yield node("NonZero", below(2, 8, 512))
    yield node("Compress", normal(8400, 85), flags(8400, share=0.1), axis=0)
    yield node("Compress", normal(100_000), flags(100_000))
    yield node("Unique", below(1000, 20_000), outputs=4)
    yield node("Unique", below(10**6, 2000), sorted=0)
    yield node("Unique", below(16, 5000, 3), axis=0, outputs=4)


@family
def quantization():
    def octets(*shape):
        return below(256, *shape, dtype=np.uint8)

    def signed(*shape):  # of seven bits, which onnxruntime's products need not to saturate without VNNI
        return Fixed(below(127, *shape, dtype=np.int8) - np.int8(63))

    zero, scales = np.uint8(128), Fixed(between(0.01, 0.1, 64))
    factors = 0.02, zero, signed(768, 768), 0.01, np.int8(0), 0.5, zero
    filters = 0.02, zero, signed(64, 64, 3, 3), 0.01, np.int8(0), 0.5, zero
    for case in [
        node("QuantizeLinear", normal(*MAP), 0.02, zero),
        node("QuantizeLinear", normal(*TOKEN), 0.02, np.int8(0)),
        node("QuantizeLinear", normal(*MAP), scales, Fixed(octets(64))),
        node("DequantizeLinear", octets(*MAP), 0.02, zero),
        node("DequantizeLinear", octets(*MAP), scales, Fixed(octets(64))),
        node("DequantizeLinear", octets(512, 1024), Fixed(between(0.01, 0.1, 512, 32)), block_size=32),
        node("DynamicQuantizeLinear", normal(*HIDDEN), outputs=3),
        node("MatMulInteger", octets(128, 768), signed(768, 768), zero),
        node("QLinearMatMul", octets(128, 768), *factors),
        node("ConvInteger", octets(*MAP), Fixed(octets(64, 64, 3, 3) // 2), zero),
        node("QLinearConv", octets(*MAP), *filters),
    ]:
        yield replace(case, rounds=True, tolerance=1e-3)


@family
def spectra():
    for case in [
        node("DFT", normal(100, 512, 1), onesided=1),
        node("DFT", normal(1, 16384, 2)),
        node("DFT", normal(64, 400, 2), inverse=1),
        node("DFT", normal(8, 1009, 1)),
        node("DFT", normal(16, 64, 64, 2), None, 1),
        node("STFT", normal(1, 48_000, 1), 160, Fixed(np.hanning(400).astype(np.float32))),
        node("STFT", normal(1, 48_000, 1), 256, Fixed(np.hanning(1024).astype(np.float32))),
    ]:
        yield replace(case, tolerance=1e-3)


@family
def random():
    for case in [
        node("RandomNormalLike", normal(1, 192, 500), mean=1.0),
        node("RandomNormalLike", normal(1, 4, 64, 64), mean=1.0),
        node("RandomUniformLike", normal(*TOKENS)),
        node("Bernoulli", between(0, 1, *TOKENS)),
        node("Multinomial", normal(16, 5000), sample_size=500),
        node("Dropout", between(1, 2, *TOKENS), 0.1, True),
    ]:
        yield replace(case, is_random=True, tolerance=0.1)


@family
def recurrent():
    for operator, gates, steps, batch, size, ways in [
        ("LSTM", 4, 100, 1, 256, 1), ("LSTM", 4, 50, 16, 128, 2), ("LSTM", 4, 1, 1, 128, 1), ("GRU", 3, 100, 1, 256, 1),
        ("GRU", 3, 50, 16, 128, 2), ("RNN", 1, 100, 4, 128, 1),
    ]:  # fmt: skip
        held = weights(ways, gates * size, size), weights(ways, gates * size, size), weights(ways, 2 * gates * size)
        direction = "forward" if ways == 1 else "bidirectional"
        yield node(operator, normal(steps, batch, size), *held, hidden_size=size, direction=direction)


@family
def control():
    branches = "then_branch = a () => (p) { p = Relu(x) }, else_branch = b () => (q) { q = Neg(x) }"
    for name, shape in (("token", TOKEN), ("map", MAP)):
        yield program(f"If on a {name}", f"y = If <{branches}> (c)", c=np.array(True), x=normal(*shape))
    step = "(int64 i, bool c, float[1, 128] h) => (bool d, float[1, 128] g)"
    step += "{ d = Identity(c) p = MatMul(h, w) g = Tanh(p) }"
    operands = {"n": np.array(100), "go": np.array(True), "x": normal(1, 128)}
    yield program("Loop of products", f"y = Loop <body = step {step}> (n, go, x)", **operands, w=weights(128, 128))
    step = "(int64 i, bool c) => (bool d, float[768] r) { d = Identity(c) r = Gather(x, i) }"
    yield program("Loop of rows", f"y = Loop <body = step {step}> (n, go)", **operands | {"x": normal(100, 768)})
    step = "(float[256] s, float[256] r) => (float[256] t, float[256] u) { t = Add(s, r) u = Tanh(t) }"
    text = f"last, y = Scan <num_scan_inputs = 1, body = step {step}> (first, x)"
    yield program("Scan of rows", text, first=normal(256), x=normal(200, 256))


@family
def sequences():
    stack = "y = ConcatFromSequence <axis = 0> (t)"
    yield program("split and joined", f"t = SplitToSequence <axis = 1> (x) {stack}", x=normal(*TOKENS))
    text = "s = SplitToSequence(x, parts) y = SequenceAt(s, i)"
    yield program("one of a split", text, x=normal(1000, 256), parts=np.array([100, 400, 500]), i=np.array(1))
    text = f"s = SequenceConstruct(a, b) r = SequenceInsert(s, a) t = SequenceErase(r, i) {stack}"
    yield program("inserted and erased", text, a=normal(*TOKENS), b=normal(*TOKENS), i=np.array(0))
    step = "(float[n, 256] a) => (float[n, 256] b) { b = Relu(a) }"
    text = f"s = SplitToSequence(x, parts) t = SequenceMap <body = step {step}> (s) {stack}"
    yield program("SequenceMap", text, x=normal(1000, 256), parts=np.full(20, 50))
    step = "(int64 i, bool c, seq(float[1, 768]) s) => (bool d, seq(float[1, 768]) u)"
    step += "{ d = Identity(c) r = Gather(x, i) u = SequenceInsert(s, r) }"
    text = f"e = SequenceEmpty() t = Loop <body = step {step}> (n, go, e) {stack}"
    yield program("appended in a Loop", text, n=np.array(100), go=np.array(True), x=normal(100, 1, 768))


@family
def text():
    known = vocabulary(5000).tolist()
    pool = known + words(200, 2 * 3000).tolist()
    pool[5000:] = [word for pair in dict.fromkeys(zip(pool[5000::2], pool[5001::2])) for word in pair]
    counting = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0, "ngram_counts": [0, 5000]}
    counting |= {"mode": "TF", "ngram_indexes": list(range(5000 + (len(pool) - 5000) // 2))}
    for shape in ((1, 50), (64, 200)):
        yield node("TfIdfVectorizer", words(8000, *shape), pool_strings=pool, **counting)
    yield node("TfIdfVectorizer", below(300, 64, 200), pool_int64s=[int(word[4:]) for word in pool], **counting)
    for count in (1, 10_000):
        yield node("LabelEncoder", words(8000, count), domain=ML, keys_strings=known, values_int64s=range(5000))
    yield node("CategoryMapper", below(5000, 1000), domain=ML, cats_strings=known, cats_int64s=range(5000))
    yield node("OneHotEncoder", words(50, 1000, 1), domain=ML, cats_strings=known[:50])
    yield node("StringNormalizer", words(8000, 1000), case_change_action="LOWER", stopwords=known[:100], locale="C")
    yield node("StringConcat", words(8000, 1000), words(8000, 1000))
    yield node("Equal", words(20, 1000), words(20, 1000))
    yield node("RegexFullMatch", words(8000, 1000), pattern=r"\w+[05]")
    lines = np.array([" ".join(row) for row in words(8000, 64, 50)], object)
    yield node("StringSplit", lines, outputs=2)
    yield node("Tokenizer", lines, domain="com.microsoft", mark=0, mincharnum=1, pad_value="#", tokenexp="[a-zA-Z0-9]+")


@family
def classical():
    def numbers(*shape):
        return (normal(*shape) / 5).ravel().tolist()

    for rows in (1, 10_000):
        yield node("Scaler", normal(rows, 30), domain=ML, offset=numbers(30), scale=numbers(30))
        linear = {"coefficients": numbers(3, 30), "intercepts": numbers(3), "classlabels_ints": [0, 1, 2]}
        yield node("LinearClassifier", normal(rows, 30), domain=ML, outputs=2, post_transform="SOFTMAX", **linear)
    table = normal(10_000, 30)
    yield node("LinearRegressor", table, domain=ML, coefficients=numbers(30), intercepts=[1.0])
    yield node("Normalizer", table, domain=ML, norm="L2")
    yield node("Binarizer", table, domain=ML)
    yield node("Imputer", table.round(), domain=ML, imputed_value_floats=numbers(30))
    yield node("ArrayFeatureExtractor", table, [3, 7, 8, 20], domain=ML)
    yield node("FeatureVectorizer", table, table[:, :5].copy(), domain=ML, inputdimensions=[30, 5])
    yield node("OneHotEncoder", below(50, 10_000, 1), domain=ML, cats_int64s=range(50))
    for spacing in (1, 10**6):
        keys = {"keys_int64s": range(0, 2000 * spacing, spacing), "values_floats": numbers(2000)}
        case = node("LabelEncoder", below(2000, 10_000) * spacing, domain=ML, **keys)
        yield replace(case, label=f"LabelEncoder(int64 10000, keys {spacing} apart)")
    yield node("ZipMap", table[:1000, :3].copy(), domain=ML, classlabels_int64s=[0, 1, 2])
    kernel = {"kernel_type": "RBF", "kernel_params": [0.03, 0.0, 3.0], "support_vectors": numbers(500, 30)}
    kernel |= {"coefficients": numbers(500), "rho": [0.1]}
    yield node("SVMRegressor", table[:1000], domain=ML, n_supports=500, **kernel)
    classes = {"vectors_per_class": [250, 250], "classlabels_ints": [0, 1]}
    yield node("SVMClassifier", table[:1000], domain=ML, outputs=2, **classes, **kernel)
    ids = np.tile(np.arange(127), 100)  # a hundred full trees, each with 63 forks
    trees, forks = np.arange(100).repeat(127), ids < 63
    forest = {
        "nodes_treeids": trees, "nodes_nodeids": ids, "nodes_featureids": below(30, ids.size),
        "nodes_modes": np.where(forks, "BRANCH_LEQ", "LEAF"), "nodes_values": normal(ids.size),
        "nodes_truenodeids": (2 * ids + 1) * forks, "nodes_falsenodeids": (2 * ids + 2) * forks,
        "target_treeids": trees[~forks], "target_nodeids": ids[~forks], "target_ids": 0 * ids[~forks],
        "target_weights": normal(6400),
    }  # fmt: skip
    listed = {name: array.tolist() for name, array in forest.items()}
    yield node("TreeEnsembleRegressor", table[:1000], domain=ML, n_targets=1, **listed)
