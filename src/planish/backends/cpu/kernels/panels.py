"""Where a product's right operand comes from, a panel at a time."""

from dataclasses import dataclass

from planish.backends.cpu.kernels.microkernel import Tile
from planish.backends.cpu.language import Int, Kernel, Lanes, Pointer, dot
from planish.ir import dims
from planish.ir.tensors import Tensor
from planish.ir.types import F32, I32
from planish.ops import BlockMatMul


@dataclass
class Panels:
    """A constant that was packed when the engine started: [*batch, panels, *depth, width]."""

    k: Kernel
    tile: Tile
    right: Tensor

    is_ready = True  # so the next one lies right behind it

    def reserve(self) -> None:
        """Ask for scratch memory."""

    def panel(self, batch: list[Int], number: Int) -> Pointer:
        return self._start(self.right, [*batch, number])

    def _start(self, x: Tensor, index: list[Int]) -> Pointer:
        return self.k.start_of(x) + dot(index, self.k.dims(x.strides[: len(index)]))


class CopiedPanels(Panels):
    """Any [*batch, depth, columns]. Each panel is copied when it is needed."""

    is_ready = False

    def reserve(self) -> None:
        self._own = self.k.scratch(self.tile.dtype, self.tile.panel_size(self.k.dim(self.right.shape[-2])))

    def panel(self, batch: list[Int], number: Int) -> Pointer:
        (depth, columns), (depth_stride, stride) = (
            self.k.dims(self.right.shape[-2:]),
            self.k.dims(self.right.strides[-2:]),
        )
        first = number * self.tile.width
        source = self._start(self.right, batch) + first * stride
        self.tile.pack(self.k, self._own, source, depth, depth_stride, columns - first, stride)
        return self._own


@dataclass
class DecodedPanels(Panels):
    """Codes, scales and zeros, all packed. Only the panel in use is ever float32."""

    op: BlockMatMul
    scales: Tensor
    zeros: Tensor

    is_ready = False

    def reserve(self) -> None:
        self._blocks = dims.evaluate(self.scales.shape[-2], {})
        self._own = self.k.scratch(F32, self._blocks * self.op.block * self.tile.width)

    def panel(self, batch: list[Int], number: Int) -> Pointer:
        k, width, per_byte = self.k, self.tile.width, 8 // self.op.bits
        codes, scales, zeros = (self._start(x, [number]) for x in (self.right, self.scales, self.zeros))
        rows, panel_bytes = self.op.block // per_byte, k.dim(self.right.strides[0])
        for block in k.loop(self._blocks):
            scale, zero = scales[Lanes(block * width, width)], zeros[Lanes(block * width, width)].to(I32)
            for row in k.loop((block + 1) * rows, block * rows):
                (codes + (row * width + panel_bytes)).prefetch()
                byte = codes[Lanes(row * width, width)].to(I32)
                for turn, code in enumerate([byte] if per_byte == 1 else [byte & 15, byte >> 4]):
                    self._own[Lanes((row * per_byte + turn) * width, width)] = (code - zero).to(F32) * scale
        return self._own
