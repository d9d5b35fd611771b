"""The check of any quantizer's codes."""

from typing import Any

import numpy as np

from jaxml._core.backend.namespace import is_traced
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs import arrays


def as_codes(codes: Any, levels: int) -> Any:
    codes = arrays.as_numbers("codes", codes)[0]
    if codes.dtype.kind not in "iu":
        raise TypeError(f"codes must be integers, as from encode, not {codes.dtype}.")
    could_be_outside = np.iinfo(codes.dtype).min < 0 or np.iinfo(codes.dtype).max >= levels
    if could_be_outside and not is_traced(codes) and codes.size:
        low, high = (codes.min(), codes.max()) if isinstance(codes, np.ndarray) else _range(codes)
        if not is_traced(low) and not 0 <= int(low) <= int(high) < levels:
            raise ValueError(f"codes must be from 0 to {levels - 1:,}, since the codebook has {levels:,} levels.")
    return codes


@compiled
def _range(codes: Any) -> tuple[Any, Any]:
    return codes.min(), codes.max()
