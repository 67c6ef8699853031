import numpy as np

from imbal_spark.runtime.packed_rows import pack_rows, spool_blobs, unpack_rows


def test_spooling_consumes_all_input_before_it_yields_the_same_rows():
    chunks = np.arange(60).reshape(4, 5, 3)
    remaining = iter(chunks)
    unpacked = unpack_rows(spool_blobs(batch for chunk in remaining for batch in pack_rows(chunk, 7)), 3)
    first = next(unpacked)
    assert next(remaining, None) is None
    assert [(key, rows.tolist()) for key, rows in (first, *unpacked)] == [(7, chunk.tolist()) for chunk in chunks]


def test_spooling_accepts_no_input():
    assert not list(spool_blobs([]))
