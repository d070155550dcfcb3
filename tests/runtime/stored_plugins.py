"""The plugins that the stored engines name."""

import numpy as np
import numpy.typing as npt

import planish.plugin as trtp


def register():
    @trtp.register("stored::Above")
    def describe(x: trtp.TensorDesc, limits: npt.NDArray[np.float32]) -> tuple[trtp.TensorDesc, trtp.TensorDesc]:
        count = trtp.size_tensor(opt=x.shape_expr[0] // 2, upper_bound=x.shape_expr[0])
        kept = x.like()
        kept.shape_expr[0] = count.expr()
        return kept, count

    @trtp.impl("stored::Above")
    def compute(x, limits, outputs):
        x, kept, count = map(np.asarray, (x, *outputs))
        chosen = x[(x > limits).all(axis=1)]
        kept[: len(chosen)], count[...] = chosen, len(chosen)

    @trtp.register("stored::Scale")
    def describe_scale(x: trtp.TensorDesc, factor: float) -> trtp.TensorDesc:
        return x.like()

    @trtp.autotune("stored::Scale")
    def offer(x, factor, outputs):
        return [trtp.AutoTuneCombination("FP32, FP32", "HWC", [3])]

    @trtp.impl("stored::Scale")
    def scale(x, factor, outputs, tactic):
        np.multiply(np.asarray(x), factor * tactic, out=np.asarray(outputs[0]))
