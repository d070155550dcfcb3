"""The ways in which one node can run: a type and a layout for each of its tensors, and a tactic."""

import string
from enum import StrEnum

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

    @property
    def least_rank(self) -> int:
        """The number of axes from the channels on."""
        return 0 if self == Layout.LINEAR else 4 if "D" in self else 3

    @property
    def is_blocked(self) -> bool:
        """Whether the channels are cut into blocks, and only a block's own are last."""
        return self.startswith("C")

    @property
    def block(self) -> int:
        """The channels are padded with zeros to a multiple of this."""
        return int(self.lstrip(string.ascii_uppercase) or 1)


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
