"""A large NumPy matrix that the CPU device reads in place.

The device adopts only a buffer that starts on a 64-byte boundary, and a large array from `malloc` starts 16
bytes after one. Copying it can take as long as a whole fit, so the device gets a flat view that starts at the
boundary. Those 16 bytes lie in the same page as the first row, so they are mapped; they are never used.
"""

import jax
import numpy as np
from jax import Array, lax
from numpy.lib.stride_tricks import as_strided

from jaxml._core import hardware
from jaxml._core.tracing import pytree, static

_LEAD = 16
_WORTHWHILE = 2**24  # bytes; below this a copy is quick, and spares a second compiled program


def can_borrow(X: np.ndarray, dtype: np.dtype) -> bool:
    plain = X.dtype == dtype and X.flags.c_contiguous and X.nbytes >= _WORTHWHILE and X.size < 2**31 - _LEAD
    return plain and X.ctypes.data % 64 in (0, _LEAD) and hardware.platform().shares_memory


@pytree
class Borrowed:
    flat: Array
    shape: tuple[int, int] = static()

    def rows(self, start: Array | int, size: int) -> Array:
        n, lead = self.shape[1], _LEAD // self.flat.dtype.itemsize
        return lax.dynamic_slice_in_dim(self.flat, lead + start * n, size * n, allow_negative_indices=False).reshape(
            size, n
        )

    def __getitem__(self, index: Array) -> Array:
        return jax.vmap(lambda i: self.rows(i, 1))(index.ravel()).reshape(*index.shape, self.shape[1])


def borrow(X: np.ndarray) -> "Borrowed | np.ndarray":
    """`X` in a form that `device_put` does not copy, if there is one."""
    if X.ndim != 2 or not can_borrow(X, X.dtype) or X.ctypes.data % 64 == 0:
        return X
    boundary = as_strided(X, (2,), (-_LEAD,), writeable=False)[1:]
    flat = as_strided(boundary, (_LEAD // X.itemsize + X.size,), (X.itemsize,), writeable=False)
    return Borrowed(flat, X.shape)  # type: ignore[arg-type]
