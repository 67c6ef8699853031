import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from imbal_spark.inference.calibrator import Calibrator


def convert_to_raw_scores(margins):
    return expit(np.outer(margins, [-1, 1]))


@settings(deadline=None)  # the first example imports scipy.optimize
@given(st.integers(0, 999), st.sampled_from([-1, 0, 0.3, 3]))
def test_the_calibrator_is_strictly_increasing_and_matches_the_prior_for_any_true_slope(seed, true_slope):
    rng = np.random.default_rng(seed)
    margins = rng.standard_normal(1500)
    y = (rng.random(1500) < expit(true_slope * margins - 1)).astype(int)
    raw_scores, score_grid = convert_to_raw_scores(margins), convert_to_raw_scores(np.linspace(-6, 6, 99))
    calibrator = Calibrator.fit(raw_scores, y, np.ones(1500), 1e-15, np.zeros(2))
    assert (np.diff(calibrator.calibrate_scores(score_grid)[:, 1]) > 0).all()
    assert calibrator.calibrate_scores(raw_scores)[:, 1].mean() == pytest.approx(y.mean(), rel=0.01)
