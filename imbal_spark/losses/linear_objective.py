"""The L2-penalized focal loss of a linear model, and its minimization by Newton's method or L-BFGS."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement

import numpy as np

from imbal_spark.arrays import Array, iter_slices
from imbal_spark.losses.focal import FocalLossTerms, add_reference_margin

MAX_NEWTON_PARAMETERS = 400  # with more, computing a Hessian costs more than the passes that it saves

_ObjectiveFunction = Callable[[Array], tuple[float, Array, Array]]  # flat coefficients to loss, gradient and Hessian
_Solution = tuple[Array, int, bool]  # coefficients, evaluation count, whether the optimizer converged


@dataclass(frozen=True)
class LinearObjective:
    """Coefficients are [design matrix column and then the intercept, class]. Two classes have a single column."""

    alpha: Array  # by class
    gamma: Array  # by class
    l2_penalty: Array  # for each design matrix column, and then 0 for the intercept

    @property
    def coefficient_shape(self) -> tuple[int, int]:
        return len(self.l2_penalty), 1 if len(self.alpha) == 2 else len(self.alpha)

    @property
    def parameter_count(self) -> int:
        return self.coefficient_shape[0] * self.coefficient_shape[1]

    def compute_partial_sums(self, coefficients: Array, design_matrix: Array, y: Array, weights: Array) -> Array:
        """Return the loss, the gradient and, for Newton's method, the Hessian, in a vector that sums over batches."""
        shape, uses_newton = self.coefficient_shape, self.parameter_count <= MAX_NEWTON_PARAMETERS
        first_class = len(self.alpha) - shape[1]  # the first that has coefficients
        loss, gradient, hessian = 0.0, np.zeros(shape), np.zeros(shape * 2 if uses_newton else 0)
        for block in iter_slices(len(y), max(256, (1 << 17) // shape[0])):
            rows, labels = design_matrix[block], y[block]
            margins = add_reference_margin(rows @ coefficients[:-1] + coefficients[-1])
            terms = FocalLossTerms.from_margins(
                margins, labels, self.alpha[labels] * weights[block], self.gamma[labels]
            )
            loss, margin_gradient = loss + terms.loss.sum(), terms.gradient[:, first_class:]
            gradient += np.vstack([rows.T @ margin_gradient, margin_gradient.sum(axis=0)])
            rows = np.column_stack([rows, np.ones(len(labels))]) if uses_newton else rows
            for i, j in combinations_with_replacement(range(shape[1] if uses_newton else 0), 2):
                second_derivative = terms.compute_hessian_entry(i + first_class, j + first_class)
                hessian[:, i, :, j] += rows.T @ (rows * second_derivative[:, None])
                hessian[:, j, :, i] = hessian[:, i, :, j]
        return np.concatenate([[loss], gradient.ravel(), hessian.ravel()])

    def minimize_loss(
        self, compute_sums: Callable[[Array], Array], initial_coefficients: Array, max_iter: int, tol: float
    ) -> _Solution:
        """Return the coefficients, the number of calls of `compute_sums`, and whether the optimizer converged.

        `compute_sums(coefficients)` returns the total of `compute_partial_sums` over all rows.
        """
        shape, count = self.coefficient_shape, self.parameter_count
        penalty = np.repeat(self.l2_penalty, shape[1])

        def evaluate_objective(theta: Array) -> tuple[float, Array, Array]:
            sums = compute_sums(theta.reshape(shape))
            return sums[0] + penalty @ theta**2 / 2, sums[1 : 1 + count] + penalty * theta, sums[1 + count :]

        optimize = _run_newton if count <= MAX_NEWTON_PARAMETERS else _run_lbfgs
        theta, call_count, converged = optimize(
            evaluate_objective, initial_coefficients.ravel(), penalty, max_iter, tol
        )
        return theta.reshape(shape), call_count, converged

    def fit_coefficients(
        self,
        design_matrix: Array,
        y: Array,
        weights: Array,
        initial_coefficients: Array | None = None,
        tol: float = 1e-8,
        max_iter: int = 200,
    ) -> Array:
        """Return the coefficients that minimize the loss of rows that are in memory."""
        initial = np.zeros(self.coefficient_shape) if initial_coefficients is None else initial_coefficients
        compute_sums = partial(self.compute_partial_sums, design_matrix=design_matrix, y=y, weights=weights)
        return self.minimize_loss(compute_sums, initial, max_iter, tol)[0]


def _run_newton(evaluate: _ObjectiveFunction, theta: Array, penalty: Array, max_iter: int, tol: float) -> _Solution:
    best_loss, step = np.inf, np.zeros_like(theta)
    for call_count in range(1, max_iter + 1):
        loss, gradient, hessian = evaluate(theta + step)
        if not loss <= best_loss:
            step /= 4
            continue
        theta, best_loss = theta + step, loss
        # Focal loss is not convex, so the step uses the absolute eigenvalues of the Hessian.
        hessian = hessian.reshape(len(theta), -1) + np.diag(penalty)
        scale = 1 / np.sqrt(np.abs(hessian.diagonal()) + 1e-300)
        eigenvalues, eigenvectors = np.linalg.eigh(hessian * scale * scale[:, None])
        step = -scale * (eigenvectors @ ((scale * gradient) @ eigenvectors / np.maximum(np.abs(eigenvalues), 1e-9)))
        if -gradient @ step <= tol * loss:  # convergence is quadratic: this step leaves an error of about tol**2
            return theta + step, call_count, True
    return theta, max_iter, False


def _run_lbfgs(evaluate: _ObjectiveFunction, theta: Array, penalty: Array, max_iter: int, tol: float) -> _Solution:
    from scipy.optimize import minimize

    options = {"maxfun": max_iter, "maxiter": max_iter, "ftol": tol / 1000, "maxcor": 30}
    result = minimize(lambda point: evaluate(point)[:2], theta, jac=True, method="L-BFGS-B", options=options)
    return result.x, result.nfev, result.status != 1
