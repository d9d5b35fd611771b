"""Support vector machines. With y = ±1 and z the decision function:

    cost = C·Σ wᵢ·max(0, 1 - yᵢ·zᵢ) + ½‖coef‖²

A linear machine has `z = x @ coef + intercept`. A kernel machine has `z = k(x, support_vectors) @ dual_coef +
intercept`, and its `‖coef‖²` is `dual_coefᵀ K dual_coef`.

>>> from jaxml import svm
>>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], ["same", "same", "other", "other"]
>>> svm.fit(X, y, kernel="rbf").predict([[0.9, 0.8], [0.1, 0.9]]).tolist()
['same', 'other']
"""

from jaxml._core.linear.objective import Linear as Params
from jaxml.svm._fit import fit
from jaxml.svm._kernels import rbf_kernel
from jaxml.svm._model import KernelSVM, LinearSVM
from jaxml.svm._objective import cost, grad
from jaxml.svm._scores import KernelParams

__all__ = ["KernelParams", "KernelSVM", "LinearSVM", "Params", "cost", "fit", "grad", "rbf_kernel"]
