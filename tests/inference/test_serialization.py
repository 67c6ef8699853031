from unittest.mock import Mock

import numpy as np

from imbal_spark.inference.serialization import decode_state, encode_state


def test_an_array_that_base_learners_share_is_stored_and_loaded_once():
    shared = np.arange(10_000)
    content = encode_state([shared, shared, np.ones(2)], Mock())
    first, second, other = decode_state(content, Mock())
    assert len(content) < 1.1 * shared.nbytes
    assert first is second and (first == shared).all() and other.tolist() == [1, 1]
