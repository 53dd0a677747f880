"""Type aliases for arrays that cross module boundaries. See docs/conventions.md."""

from typing import TYPE_CHECKING, Annotated, TypeAlias

import numpy as np

# Shapes use jaxtyping's notation. They are not checked at run time, so jaxtyping is not imported.
if TYPE_CHECKING:
    from typing import Annotated as Bool
    from typing import Annotated as Float
    from typing import Annotated as Float32
    from typing import Annotated as Float64
    from typing import Annotated as Int
    from typing import Annotated as Int32
    from typing import Annotated as Int64
    from typing import Annotated as UInt8
    from typing import Annotated as UInt16
    from typing import Annotated as UInt32
else:

    class _Dtype(str):
        def __getitem__(self, array_and_axes: tuple[type, str]) -> object:
            return Annotated[array_and_axes[0], str(self), array_and_axes[1]]

    Bool, Float, Float32, Float64 = map(_Dtype, ("bool_", "any float", "float32", "float64"))
    Int, Int32, Int64, UInt8, UInt16, UInt32 = map(_Dtype, ("any int", "int32", "int64", "uint8", "uint16", "uint32"))

type Size = tuple[int, int]
"""(width, height) in pixels."""
type Sizes = Int[np.ndarray, "T 2"]

type Image = UInt8[np.ndarray, "H W 3"]
type Grey = UInt8[np.ndarray, "H W"]
type Map = Float[np.ndarray, "H W"]
type Mask = Bool[np.ndarray, "H W"]
type Flow = Float[np.ndarray, "H W 2"]
type Pose = Float[np.ndarray, "4 4"]
type Poses = Float[np.ndarray, "*T 4 4"]
type Intrinsics = Float[np.ndarray, "*T 3 3"]
type Points = Float[np.ndarray, "*N 3"]
type Pixels = Float[np.ndarray, "*N 2"]
type Indices = Int[np.ndarray, " N"]
type Flags = Bool[np.ndarray, " T"]
type Series = Float[np.ndarray, " T"]
