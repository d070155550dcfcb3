"""Matrix products and convolutions."""

from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import mat_mul, widen
from planish.frontends.shared.convolution import conv, conv_transpose
from planish.frontends.shared.einsum import einsum
from planish.ir.graph import Value
from planish.ir.types import F64, FLOATS
from planish.ops.build import cast, move_axis
from planish.ops.checks import expect, require_broadcastable

onnx_op("MatMul")(mat_mul)
onnx_op("Einsum")(einsum)
onnx_op("Conv")(conv)
onnx_op("ConvTranspose")(conv_transpose)


@onnx_op("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    expect(b.rank == 2, f"the second factor must be a matrix, but is {b.type}")
    product = mat_mul(move_axis(a, -1, -2) if transA and a.rank > 1 else a, move_axis(b, -1, -2) if transB else b)
    whole = float(alpha).is_integer() and float(beta).is_integer() and min(alpha, beta) >= 0
    dtype = widen(product).dtype if a.dtype in FLOATS or whole else F64

    def scaled(x: Value, factor: float) -> Value:
        return cast(x, dtype) if factor == 1 else cast(x, dtype) * factor

    result = scaled(product, alpha)
    if c is not None and beta != 0:
        require_broadcastable(c.shape, product.shape)
        result = result + scaled(c, beta)
    return cast(result, a.dtype)
