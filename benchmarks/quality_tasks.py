"""The classification tasks of the quality benchmarks, and their folds."""

from pathlib import Path

import pandas as pd
from sklearn.model_selection import StratifiedKFold
from tables import PREPARED_TRANSACTIONS

LARGE_PUBLIC_TASKS = ["nyc_flights", "creditcard", "covertype", "give_me_some_credit"]
PUBLIC_TASKS = [
    *LARGE_PUBLIC_TASKS,
    *("adult", "bank_marketing", "letter", "mammography", "telco_churn", "page_blocks"),
    *("phoneme", "sick", "ozone", "oil", "pima"),
]
SIMULATED_TASKS = ["1m", "noise", PREPARED_TRANSACTIONS]
LARGE_TASKS = [*LARGE_PUBLIC_TASKS, *SIMULATED_TASKS]
MULTICLASS_TASKS = ["page_blocks", "shuttle", "covertype"]


def split_folds(path, *, is_binary=True):
    """Return four stratified (train, test) pairs, or only the first above 30,000 rows.

    With `is_binary`, the minority gets label 1.
    """
    frame, task = pd.read_parquet(path), Path(path).stem
    frame = frame.drop(columns=["duration"] if task == "bank_marketing" else [])
    if is_binary:
        class_sizes = frame.label.value_counts()
        minority_masks = {
            "letter": frame.label == max(class_sizes.index),
            "page_blocks": frame.label != class_sizes.index[0],
        }
        frame["label"] = minority_masks.get(task, frame.label == class_sizes.index[-1]).astype(int)
    key_columns = [name for name in frame if frame[name].dtype == object and frame[name].nunique() == len(frame)]
    frame = frame.drop(columns=["id", *key_columns], errors="ignore")
    splits = list(StratifiedKFold(4, shuffle=True, random_state=1).split(frame, frame.label))
    return [(frame.iloc[train], frame.iloc[test]) for train, test in splits[: 1 if len(frame) > 30_000 else 4]]
