"""Small test tables, and reference implementations that share no code with the package."""

import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from imbal_spark.errors import ImbalSparkError


def expect_error(*fragments):
    """Expect an ImbalSparkError whose message contains `fragments`, in order."""
    return pytest.raises(ImbalSparkError, match=".*".join(map(re.escape, fragments)))


def make_blobs(sizes, width=3, seed=0, gap=1.0):
    """Return overlapping Gaussian classes without distance ties, with the columns id, x0, x1, ..., label."""
    rng = np.random.default_rng(seed)
    label = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.standard_normal((len(label), width)) + gap * np.eye(len(sizes), width)[label]
    return pd.DataFrame({"id": np.arange(len(label)), **{f"x{j}": x[:, j] for j in range(width)}, "label": label})


def split_features_and_label(frame):
    return frame.filter(regex=r"^x\d").to_numpy(), frame["label"].to_numpy()


def collect_multiset(df):
    """Return a multiset of the rows' reprs, in which NaN equals itself and -0.0 does not equal 0.0."""
    return Counter(map(repr, df.collect()))


def collect_ids(df):
    return sorted(row.id for row in df.select("id").collect())


def collect_class_counts(df, label="label"):
    return dict(Counter(row[0] for row in df.select(label).collect()))


def compute_distances(frame, numeric, categorical=(), scale=True, rows=slice(None)):
    """Return the float64 distances from `rows` to all rows, as docs/samplers.md defines them; infinity to itself."""
    x = frame[list(numeric)].to_numpy(float)
    deviations = np.nan_to_num(pd.DataFrame(x).std(ddof=0).to_numpy()).astype(np.float32).astype(float)
    deviations[(pd.DataFrame(x).nunique() <= 1).to_numpy()] = 0
    squared_distances = np.zeros((len(x[rows]), len(x)))
    for column, deviation in zip(x.T, np.where(deviations > 0, deviations, 1)):
        squared_differences = np.square((column[rows, None] - column) / (deviation if scale else 1))
        if np.isnan(column).any():
            is_one_null = np.isnan(column[rows, None]) != np.isnan(column)
            squared_differences = np.where(
                is_one_null, 1 if scale else deviation**2, np.nan_to_num(squared_differences)
            )
        squared_distances += squared_differences
    mismatch_distance = 1 if scale or not len(numeric) else np.median(deviations) or 1
    for name in categorical:
        codes = pd.factorize(frame[name])[0]
        squared_distances += (codes[rows, None] != codes) * mismatch_distance**2
    squared_distances[np.arange(len(squared_distances)), np.arange(len(x))[rows]] = np.inf
    return np.sqrt(squared_distances)


def find_mutual_nearest_indices(frame, numeric, categorical=(), scale=True):
    """Return, by brute force, the index of each row's mutual strictly nearest neighbor, or -1 if it has none."""
    nearest, batch_size = np.full(len(frame), -1), 200
    for start in range(0, len(frame), batch_size):
        batch = slice(start, start + batch_size)
        distances = compute_distances(frame, numeric, categorical, scale, batch)
        first, second = np.partition(distances, 1, axis=1)[:, :2].T
        nearest[batch] = np.where(first * (1 + 1e-9) < second, distances.argmin(axis=1), -1)
    is_all_null = frame[[*numeric, *categorical]].isna().all(axis=1).to_numpy()
    is_mutual = (nearest >= 0) & (nearest[nearest] == np.arange(len(frame)))
    return np.where(is_mutual & ~is_all_null & ~is_all_null[nearest], nearest, -1)


def find_tomek_links(frame, numeric, categorical=(), scale=True):
    """Return, by brute force, a mask of the rows that are in a Tomek link."""
    neighbors, labels = find_mutual_nearest_indices(frame, numeric, categorical, scale), frame["label"].to_numpy()
    return (neighbors >= 0) & (labels[neighbors] != labels)
