"""Support vector machines. With y = ±1 and z the decision function:

    cost = C·Σ wᵢ·max(0, 1 - yᵢ·zᵢ) + ½‖coef‖²

A linear machine has `z = x @ coef + intercept`. A kernel machine has `z = k(x, support_vectors) @ dual_coef +
intercept`, and its `‖coef‖²` is `dual_coefᵀ K dual_coef`.

This is LIBSVM's objective: unlike in LIBLINEAR, the intercept has no penalty.

- With more than two classes, an exact kernel takes a vote of all pairs, as LIBSVM does. The linear kernel and landmarks
  fit each class against the rest.
- The linear kernel and landmarks are solved by Newton's method on an augmented Lagrangian, and an exact kernel in its
  dual, in memory that is proportional to the rows.
- If the margins' rounding is larger than `tol`, the duality gap must be under `tol` of the cost, or else the status is
  `STALLED`. In float32 that happens once multipliers times kernel values near 1e4. `info.cost` need not fall at every
  step.
- A kernel of your own should be positive semidefinite. A new function compiles anew, and so does one whose variables
  have changed. The model keeps the function, so leave those as they are until it has predicted.
- An `optimizer=` has converged when its cost is within `tol` of the default solver's, since the hinge's gradient does
  not vanish at the optimum.
- Gradients through a fit keep each row on its side of the margin, or on it.
- A traced fit cannot know its number of support vectors, so its arrays have m rows, which are 0 after the first
  `n_support`.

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
