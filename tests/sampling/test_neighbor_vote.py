"""The vote of EditedNearestNeighbours(kind_sel="mode") and NeighbourhoodCleaningRule, without a Spark session."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from imbal_spark.sampling.under_sampling.edited_nearest_neighbors import is_misclassified_by_vote

NO_VOTE = -1


@pytest.mark.parametrize(
    ("class_index", "votes", "expected"),
    [
        (1, [1, 1, 0], False),
        (1, [0, 0, 1], True),
        (0, [1, 0], False),
        (1, [1, 0], True),
        (1, [1, NO_VOTE, NO_VOTE], False),
        (1, [NO_VOTE, NO_VOTE], False),
    ],
    ids=["majority", "minority", "tie, lowest class", "tie, other class", "missing neighbors", "no neighbors"],
)
def test_a_row_is_misclassified_if_the_mode_is_another_class(class_index, votes, expected):
    assert is_misclassified_by_vote(np.array([class_index]), np.array([votes])).tolist() == [expected]


@given(st.integers(0, 3), st.lists(st.integers(0, 3), min_size=1, max_size=7), st.integers(0, 3))
def test_the_vote_equals_brute_force(class_index, votes, missing_count):
    vote_counts = Counter(votes)
    mode = min(vote_counts, key=lambda vote: (-vote_counts[vote], vote))
    padded_votes = np.array([votes + [NO_VOTE] * missing_count])
    assert is_misclassified_by_vote(np.array([class_index]), padded_votes).tolist() == [mode != class_index]
