"""Named arrays in .npz files.

`numpy.savez` takes names as keyword arguments, so it cannot write one called "file"; hence the zip is handled here.
"""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from planish.errors import InputError, PlanishError
from planish.ir.types import BF16, F32, Array
from planish.runtime.atomic import replacing

# The format has no bfloat16, so NumPy writes that as two anonymous bytes.
_STORED_BF16 = np.dtype("V2")


def read_arrays(path: Path) -> dict[str, Array]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                with archive.open(name) as member:
                    array = np.lib.format.read_array(member, allow_pickle=False)
                arrays[name.removesuffix(".npy")] = array.view(BF16) if array.dtype == _STORED_BF16 else array
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}.") from None
    except Exception as error:  # arbitrary bytes fail in arbitrary ways
        hint = "Write it with numpy.savez(path, name=array, ...), an array of numbers for each input."
        raise InputError(f"cannot read {str(path)!r} as an .npz file: {error}", hint) from None
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """A file that is there already is replaced only by a whole new one. bfloat16 is widened, which loses nothing."""
    for name in arrays:
        # A zip ends a name at NUL, and numpy.load answers "y.npy" with the array "y".
        if "\0" in name or (name.endswith(".npy") and name.removesuffix(".npy") in arrays):
            raise PlanishError(f"an .npz file cannot keep the name of output {name!r}.", "Rename it in the model.")
    try:
        with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    stored = array.astype(F32) if array.dtype == BF16 else array
                    np.lib.format.write_array(member, stored, allow_pickle=False)
    except OSError as error:
        raise PlanishError(f"cannot write {str(path)!r}: {error.strerror}.") from None
