"""Submitted by test_cluster.py. Runs each operation twice; in the second run, one of its tasks kills its executor."""

import os
import signal
import sys
from pathlib import Path

from pyspark import TaskContext
from pyspark.sql import SparkSession

import imbal_spark as im
from imbal_spark.classifiers.bagging import bags
from imbal_spark.neighbors import execution
from imbal_spark.runtime import packed_rows


def inject_failure(function, marker_file):
    """Wrap `function`, which runs in a stage that reads a shuffle. The first task to call it kills its own executor."""

    def call_or_kill_executor(*args):
        if TaskContext.get() and not marker_file.exists():
            try:
                marker_file.touch(exist_ok=False)
            except FileExistsError:
                return function(*args)
            # The executor JVM is the parent of the PySpark daemon, which is the parent of this worker.
            executor_pid = int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1])
            assert "CoarseGrainedExecutorBackend" in Path(f"/proc/{executor_pid}/cmdline").read_text()
            os.kill(executor_pid, signal.SIGKILL)
            os._exit(1)
        return function(*args)

    return call_or_kill_executor


def main(directory):
    spark = SparkSession.builder.getOrCreate()
    df = spark.read.parquet(str(directory / "in.parquet")).repartition(3)
    packed_rows.DRIVER_BYTES = 0  # selects the shuffle execution strategy
    bagging = im.BalancedBaggingClassifier(estimator="lightgbm", n_estimators=4)
    operations = {
        "tomek": (lambda: im.TomekLinks().fit_resample(df), execution, "ReferenceSearcher"),
        "smote": (lambda: im.SMOTE().fit_resample(df), execution, "ReferenceSearcher"),
        "bagging": (lambda: bagging.fit(df).transform(df).select("id", "score"), bags, "_train_bag"),
    }
    for name, (operation, module, attribute_name) in operations.items():
        baseline_rows = sorted(operation().collect())
        original_function, marker_file = getattr(module, attribute_name), directory / name
        setattr(module, attribute_name, inject_failure(original_function, marker_file))
        rows_after_executor_loss = sorted(operation().collect())
        setattr(module, attribute_name, original_function)
        is_identical = rows_after_executor_loss == baseline_rows
        print(f"{name}: executor_killed={marker_file.exists()}, is_identical={is_identical}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
