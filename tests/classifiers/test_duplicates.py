import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from imbal_spark.classifiers.duplicates import find_first_duplicate_indices


@given(st.integers(0, 999))
def test_rows_that_are_equal_by_chance_are_not_duplicates(seed):
    random = np.random.default_rng(seed)
    continuous, discrete = random.random((400, 3)), random.integers(0, 4, (400, 3)).astype(float)
    continuous[300:], y = continuous[:100], np.zeros(400, int)
    assert find_first_duplicate_indices(continuous.view(np.int64), y).tolist() == [*range(300), *range(100)]
    assert find_first_duplicate_indices(discrete.view(np.int64), y).tolist() == list(range(400))
