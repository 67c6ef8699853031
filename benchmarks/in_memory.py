"""In-memory peers and accuracy checks. `in_memory.py FUNCTION ARG...` calls one and prints its result as JSON.

A `prepare_*` function does the untimed setup and returns the function to time. Each runs in its own process, because
another library's thread pool can limit a peer to one core. `cores`, the CPU time over the wall time, would show that.
"""

import json
import sys
import time

import numpy as np
import pandas as pd


def read_features_and_label(path):
    frame = pd.read_parquet(path)
    return frame.filter(regex=r"^f\d+$"), frame["label"]


def read_standardized_features(path):
    x, y = read_features_and_label(path)
    return np.ascontiguousarray((x - x.mean()) / x.std(), dtype=np.float32), y.to_numpy()


def prepare_imblearn_sampler(path, class_name):
    """Time only `fit_resample`, on a table that is already in memory."""
    from imblearn import combine, over_sampling, under_sampling

    modules = (under_sampling, over_sampling, combine)
    sampler_class = next(getattr(module, class_name) for module in modules if hasattr(module, class_name))
    sampler = sampler_class(**({"n_jobs": -1} if "n_jobs" in sampler_class().get_params() else {}))
    x, y = (part.to_numpy() for part in read_features_and_label(path))
    return lambda: {"rows": len(sampler.fit_resample(x, y)[1])}


def prepare_imblearn_smote_with_io(path, output_path):
    """Time SMOTE from Parquet to Parquet, like the Spark measurement that it is compared with."""
    from imblearn.over_sampling import SMOTE

    def resample_file():
        x, y = SMOTE(random_state=0).fit_resample(*read_features_and_label(path))
        x.assign(label=y).to_parquet(output_path)
        return {"rows": len(y)}

    return resample_file


def prepare_faiss_tomek(path):
    """Time an exact search from the minority rows, and a second one from their majority neighbors."""
    import faiss

    x, y = read_standardized_features(path)

    def count_links():
        minority_indices = np.flatnonzero(y == 1)
        nearest = faiss.knn(x[minority_indices], x, 2)[1][:, 1]
        is_other_class = y[nearest] != 1
        reverse_nearest = faiss.knn(x[nearest[is_other_class]], x, 2)[1][:, 1]
        return {"links": int((reverse_nearest == minority_indices[is_other_class]).sum())}

    return count_links


def prepare_faiss_ivf(path):
    """Time a search for five neighbors of every row, with the fewest probes that reach a recall of 0.99."""
    import faiss

    x, _ = read_standardized_features(path)
    sample = x[:: len(x) // 2000]
    true_neighbors = faiss.knn(sample, x, 6)[1][:, 1:]

    def build_index():
        index = faiss.index_factory(x.shape[1], "IVF2048,Flat")
        index.train(x)
        index.add(x)
        return index

    tuning_index = build_index()
    for probe_count in range(1, 2049):
        tuning_index.nprobe = probe_count
        recall = (tuning_index.search(sample, 6)[1][:, :, None] == true_neighbors[:, None, :]).any(axis=1).mean()
        if recall >= 0.99:
            break

    def search_all_rows():
        index = build_index()
        index.nprobe = probe_count
        index.search(x, 6)
        return {"recall": float(recall), "probes": probe_count}

    return search_all_rows


def _split_by_id(path):
    """Return the training features and label, and the test ones, as the Spark learners are given them."""
    frame = pd.read_parquet(path)
    parts = (frame.query(condition) for condition in ("id % 5 > 0", "id % 5 == 0"))
    return [(part.filter(regex=r"^f\d+$"), part["label"]) for part in parts]


def prepare_catboost(path):
    """Time a fit with the default parameters, on a table that is already in memory."""
    from catboost import CatBoostClassifier

    (x, y), _ = _split_by_id(path)
    return lambda: {"rounds": CatBoostClassifier(verbose=False, allow_writing_files=False).fit(x, y).tree_count_}


def find_best_xgboost_rounds(path):
    """Return the number of rounds at which default XGBoost has its best average precision on the test rows."""
    from xgboost import XGBClassifier

    training, test = _split_by_id(path)
    model = XGBClassifier(n_estimators=2000, early_stopping_rounds=150, eval_metric="aucpr")
    return {"rounds": model.fit(*training, eval_set=[test], verbose=False).best_iteration + 1}


def compute_recall(path, neighbors_path, row_selection):
    """Compare five neighbors of about 2,000 rows with brute force. `row_selection` is "minority" or "all rows"."""
    from sklearn.neighbors import NearestNeighbors

    frame = pd.read_parquet(path, filters=[("label", "=", 1)] if row_selection == "minority" else None)
    x = frame.filter(regex=r"^f\d")
    x, ids = ((x - x.mean()) / x.std()).to_numpy(), frame["id"].to_numpy()
    query_indices = np.arange(0, len(x), max(1, len(x) // 2000))
    nearest = NearestNeighbors(n_neighbors=6, algorithm="brute").fit(x).kneighbors(x[query_indices])[1][:, 1:]
    expected = pd.DataFrame({"id": np.repeat(ids[query_indices], 5), "neighbor_id": ids[nearest].ravel()})
    actual = pd.read_parquet(neighbors_path, columns=["id", "neighbor_id"])
    return {"recall": len(expected.merge(actual)) / len(expected)}


def compute_average_precision(scored_path):
    """Evaluate on the fifth of the rows that was not used for fitting."""
    from sklearn.metrics import average_precision_score

    test = pd.read_parquet(scored_path).query("id % 5 == 0")
    # An ML vector's `type` is 1 if it is dense. A sparse one omits a probability of 0.
    scores = [vector["values"][-1] if vector["type"] or 1 in vector["indices"] else 0 for vector in test.probability]
    return {"ap": average_precision_score(test.label, scores)}


def time_call(function):
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    details = function()
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    return {"seconds": wall_seconds, "cores": round(cpu_seconds / wall_seconds, 2), **details}


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(time_call(result) if callable(result) else result))
