"""Synthetic tables. Each is generated once, under the work directory.

Those in SHAPES have the columns id, f0, f1, ... and label. The transactions are those of examples/transactions.py.
"""

import runpy
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SEED = 11  # the package's defaults were tuned on seed 0
SIZES = {
    "1m": {},
    "10k": {"row_count": 10_000},
    "50k": {"row_count": 50_000},
    "200k": {"row_count": 200_000},
    "10m": {"row_count": 10_000_000},
    **{
        f"{millions}m x 12": {"row_count": millions * 1_000_000, "feature_count": 12, "minority_fraction": 0.002}
        for millions in (1, 10, 100)
    },
}
VARIANTS = {
    "0.1% minority": {"minority_fraction": 0.001},
    "10% minority": {"minority_fraction": 0.1},
    "20% minority": {"minority_fraction": 0.2},
    "8 features": {"feature_count": 8},
    "noise": {"is_noise": True},
    "256 features, 200k": {"row_count": 200_000, "feature_count": 256},
    "768-wide array, 50k": {"row_count": 50_000, "feature_count": 768, "variant": "embedding"},
    "mostly strings, 200k": {"row_count": 200_000, "variant": "strings"},
    "70% duplicates, 200k": {"row_count": 200_000, "variant": "duplicates"},
    "23 classes, 200k": {"row_count": 200_000, "variant": "classes"},
    "1,000 groups, 200k": {"row_count": 200_000, "minority_fraction": 0.05, "variant": "groups"},
    "200 carried columns, 200k": {"row_count": 200_000, "variant": "passthrough"},
    "1 partition, 200k": {"row_count": 200_000, "rows_per_file": 200_000},
    "2,000 files, 200k": {"row_count": 200_000, "rows_per_file": 100},
}
SHAPES = SIZES | VARIANTS
WIDE_TABLE, NIGHTLY_TABLES = "256 features, 200k", ("10m x 12", "100m x 12")
RAW_TRANSACTIONS, PREPARED_TRANSACTIONS = "transactions", "prepared transactions"
PRODUCTION_TABLES = ("mammography", "1m", RAW_TRANSACTIONS)
TRANSACTION_COUNT = 1_000_000
TRANSACTION_FILE_COUNT = 4  # in time order, so the last file has the latest quarter of the rows
_CLUSTER_COUNT, _SUBSPACE_DIMENSION = 40, 8


def ensure_table(work_directory, shape):
    """Return the path of the table `shape`, after generating it if it does not exist."""
    path = Path(work_directory, "".join(character if character.isalnum() else "_" for character in shape))
    if not path.exists():
        (partial_path := path.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        if shape in SHAPES:
            _write_table(partial_path, **SHAPES[shape])
        else:
            _write_transactions(partial_path, is_prepared=shape == PREPARED_TRANSACTIONS)
        partial_path.rename(path)
    return str(path)


def _write_transactions(path, is_prepared):
    """Write the raw table without its leak, or the features that are prepared from it. The label is named `label`."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/transactions.py"))
    table = example["simulate_transactions"](TRANSACTION_COUNT, fraud_rate=0.01, seed=SEED)
    table = example["prepare_features"](table) if is_prepared else table.drop(["is_disputed"])
    table = table.rename_columns(["label" if name == "is_fraud" else name for name in table.column_names])
    rows_per_file = TRANSACTION_COUNT // TRANSACTION_FILE_COUNT
    for index in range(TRANSACTION_FILE_COUNT):
        pq.write_table(table.slice(index * rows_per_file, rows_per_file), path / f"part-{index}.parquet")


def _write_table(
    path,
    row_count=1_000_000,
    feature_count=32,
    minority_fraction=0.01,
    is_noise=False,
    variant=None,
    rows_per_file=None,
):
    """Write clusters that each lie near a low-dimensional subspace, or independent normal features if `is_noise`.

    The minority is concentrated in a few clusters, and is shifted along three axes of each cluster's subspace.
    """
    random = np.random.default_rng(SEED)
    centers = random.normal(0, 1.5, (_CLUSTER_COUNT, feature_count))
    bases = random.normal(0, 0.35, (_CLUSTER_COUNT, _SUBSPACE_DIMENSION, feature_count))
    cluster_probabilities = [random.dirichlet([concentration] * _CLUSTER_COUNT) for concentration in (1, 0.3)]
    rows_per_file = rows_per_file or min(250_000, row_count // 2)
    for first_id in range(0, row_count, rows_per_file):
        y = (random.random(rows_per_file) < minority_fraction).astype(np.int32)
        x = random.normal(0, 1 if is_noise else 0.15, (rows_per_file, feature_count))
        if is_noise:
            x[:, :8] += 0.7 * y[:, None]
        else:
            clusters = np.choose(y, [random.choice(_CLUSTER_COUNT, rows_per_file, p=p) for p in cluster_probabilities])
            minority_shift = 1.2 * y[:, None] * (np.arange(_SUBSPACE_DIMENSION) < 3)
            coordinates = random.normal(size=(rows_per_file, _SUBSPACE_DIMENSION)) + minority_shift
            for cluster, (center, basis) in enumerate(zip(centers, bases)):
                x[clusters == cluster] += center + coordinates[clusters == cluster] @ basis
        columns = {"id": first_id + np.arange(rows_per_file), **_build_columns(variant, x, y, random)}
        pq.write_table(pa.table(columns), path / f"part-{first_id:09}.parquet")


def _build_columns(variant, x, y, random):
    """Return the feature columns and the label by name, modified as `variant` specifies."""
    if variant == "duplicates":
        is_duplicate = random.random(len(y)) < 0.7
        source_indices = np.where(is_duplicate, np.minimum(random.zipf(1.5, len(y)), 999), np.arange(len(y)))
        x, y = x[source_indices], y[source_indices]
    if variant == "classes":
        y = np.where(y == 1, random.integers(1, 23, len(y)), 0)
    columns = {f"f{j}": column for j, column in enumerate(x.T)}
    if variant == "embedding":
        columns = {"embedding": pa.FixedSizeListArray.from_arrays(x.astype(np.float32).ravel(), x.shape[1])}
    if variant == "strings":
        columns |= {f"f{j}": np.rint(x[:, j] * (j % 5 + 1) / 2).astype(str) for j in range(4, x.shape[1])}
    if variant == "groups":
        columns["group"] = random.integers(1000, size=len(y))
    if variant == "passthrough":
        columns |= {f"d{j}": random.integers(20_000, size=len(y)).astype("datetime64[D]") for j in range(200)}
    return {**columns, "label": y}
