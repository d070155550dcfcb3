"""The ways in which one node can run: a type and a layout for each of its tensors, and a tactic."""

from enum import StrEnum
from typing import NamedTuple

from planish.ir import records
from planish.ir.types import DType


class Layout(StrEnum):
    """TensorRT's names. C is the axis before the last two (or, in names with a D, three)."""

    LINEAR = "LINEAR"
    HWC = "HWC"
    DHWC = "DHWC"
    HWC8 = "HWC8"
    DHWC8 = "DHWC8"
    HWC16 = "HWC16"
    CHW2 = "CHW2"
    CHW4 = "CHW4"
    CHW16 = "CHW16"
    CHW32 = "CHW32"
    CDHW32 = "CDHW32"


class Arrangement(NamedTuple):
    spatial_axes: int
    channels_last: bool  # or else the channels are cut into blocks, and only a block's own are last
    block: int  # the channels are padded with zeros to a multiple of this


ARRANGEMENTS = {
    Layout.HWC: Arrangement(2, True, 1),
    Layout.DHWC: Arrangement(3, True, 1),
    Layout.HWC8: Arrangement(2, True, 8),
    Layout.DHWC8: Arrangement(3, True, 8),
    Layout.HWC16: Arrangement(2, True, 16),
    Layout.CHW2: Arrangement(2, False, 2),
    Layout.CHW4: Arrangement(2, False, 4),
    Layout.CHW16: Arrangement(2, False, 16),
    Layout.CHW32: Arrangement(2, False, 32),
    Layout.CDHW32: Arrangement(3, False, 32),
}


def least_rank(layout: Layout) -> int:
    return 0 if layout == Layout.LINEAR else ARRANGEMENTS[layout].spatial_axes + 1


@records.stored
class Variant:
    """Inputs come first, and then outputs."""

    types: tuple[DType, ...]
    layouts: tuple[Layout, ...]
    tactic: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "layouts", tuple(map(Layout, self.layouts)))  # an engine file holds their names

    def __str__(self) -> str:
        forms = ", ".join(f"{dtype.name} {layout}" for dtype, layout in zip(self.types, self.layouts))
        return f"tactic {self.tactic} on ({forms})"
