"""Operators that PyTorch puts in a model's place on CUDA tensors. They have no kernel for the CPU to fall back on."""

from planish.errors import UnsupportedError
from planish.frontends.torch.operators.products import attention
from planish.frontends.torch.registry import aten
from planish.frontends.torch.scalars import Scalar
from planish.ir.graph import Value
from planish.ops.build import iota


@aten("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def biased_attention(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    _: bool,
    dropout: float,
    causal: bool,
    *__: bool,
    scale: Scalar | None,
) -> tuple[Value]:
    return (attention(q, k, v, bias, dropout, causal, scale=scale, enable_gqa=True),)


@aten("_scaled_dot_product_flash_attention")
def flash_attention(
    q: Value, k: Value, v: Value, dropout: float, causal: bool, _: bool, *, scale: Scalar | None
) -> tuple[Value]:
    """Unlike the others, its causal mask lets the last query see the last key."""
    if not isinstance(causal, bool):
        raise UnsupportedError("it is causal only at some sizes")
    queries, keys = q.shape[-2], k.shape[-2]
    mask = iota(keys) <= iota(queries, 1) + (keys - queries) if causal and keys != queries else None
    return (attention(q, k, v, mask, dropout, causal and mask is None, scale=scale, enable_gqa=True),)
