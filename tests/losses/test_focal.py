import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from imbal_spark.losses.focal import FocalLossTerms, add_reference_margin


def compute_reference_loss(margins, y, alpha, gamma):
    log_p = log_softmax(margins, axis=1)[np.arange(len(y)), y]
    return -alpha * (1 - np.exp(log_p)) ** gamma * log_p


@given(st.integers(0, 999), st.integers(2, 5), st.sampled_from([0, 0.5, 1, 2, 5]))
def test_loss_and_derivatives_match_the_definition_and_finite_differences(seed, class_count, gamma):
    rng = np.random.default_rng(seed)
    margins, y, alpha = 2 * rng.standard_normal((9, class_count)), rng.integers(class_count, size=9), rng.random(9)
    terms = FocalLossTerms.from_margins(margins, y, alpha, gamma)
    assert terms.loss == pytest.approx(compute_reference_loss(margins, y, alpha, gamma))
    for i, step in enumerate(1e-5 * np.eye(class_count)):
        shifted_margins = margins + step, margins - step
        upper_loss, lower_loss = (compute_reference_loss(shifted, y, alpha, gamma) for shifted in shifted_margins)
        upper, lower = (FocalLossTerms.from_margins(shifted, y, alpha, gamma) for shifted in shifted_margins)
        expected_hessian_row = (upper.gradient - lower.gradient) / 2e-5
        hessian_row = np.column_stack([terms.compute_hessian_entry(i, j) for j in range(class_count)])
        assert terms.gradient[:, i] == pytest.approx((upper_loss - lower_loss) / 2e-5, abs=1e-6)
        assert terms.compute_hessian_diagonal()[:, i] == pytest.approx(expected_hessian_row[:, i], abs=1e-6)
        assert hessian_row == pytest.approx(expected_hessian_row, abs=1e-6)
    assert (terms.compute_hessian_diagonal(positive=True) >= 0).all()


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize("class_count", [2, 3])
def test_extreme_margins_give_finite_terms(gamma, class_count):
    margins = np.zeros((10, class_count))
    margins[:, 1] = [-800, -40, 0, 40, 800] * 2
    y = np.repeat([0, 1], 5)
    with np.errstate(all="raise", under="ignore"):
        terms = FocalLossTerms.from_margins(margins, y, 3.0, gamma)
        hessian, positive_hessian = terms.compute_hessian_diagonal(), terms.compute_hessian_diagonal(positive=True)
        assert np.isfinite([terms.loss, *terms.gradient.T, *hessian.T, *positive_hessian.T]).all()
    if gamma == 0:
        assert terms.loss == pytest.approx(-3 * log_softmax(margins, axis=1)[np.arange(10), y])
        assert positive_hessian == pytest.approx(hessian)


def test_the_exact_hessian_is_negative_for_a_misclassified_row():
    terms = FocalLossTerms.from_margins(add_reference_margin(np.array([-4.0])), np.array([1]), 1.0, 2.0)
    assert terms.compute_hessian_diagonal()[0, 1] == pytest.approx(-0.047, abs=1e-3)
