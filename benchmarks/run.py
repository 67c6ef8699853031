"""Run benchmarks, merge the measurements into benchmarks/results.json, and regenerate the pages that show them.

`make bench ARGS="--data DIRECTORY"` runs every group, which takes hours.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stdout
from fnmatch import fnmatch
from pathlib import Path

import calibration
import production
import quality
import spark_peers
from meter import Meter, read_cpu_model
from publish import publish_results
from quality_peers import LARGE_TABLE_PEERS, PEERS
from quality_tasks import MULTICLASS_TASKS, PUBLIC_TASKS, SIMULATED_TASKS
from results import (
    CALIBRATION_PREFIX,
    MULTICLASS_PREFIX,
    QUALITY_PREFIX,
    REASONS_PREFIX,
    SERVING_PREFIX,
    format_baseline_ratios,
    load_results,
    round_floats,
    save_results,
)
from tables import (
    NIGHTLY_TABLES,
    PREPARED_TRANSACTIONS,
    PRODUCTION_TABLES,
    RAW_TRANSACTIONS,
    SHAPES,
    VARIANTS,
    WIDE_TABLE,
    ensure_table,
)

import imbal_spark as im
from imbal_spark.app import cli
from imbal_spark.sampling.registry import STEPS

FULL_SEARCH_STEPS = ("enn", "ncr", "smote_tomek", "allknn", "smote_enn", "repeated_enn")  # they search from most rows
GROWTH_STEPS = ("random_under", "smote", "tomek", "enn")  # one of each family
FIRST_FIT_FLAGS = ("--allow-feature-change", "--allow-worse-model")  # so an earlier model costs no second fit
PEER_STARTUP_SECONDS = 10  # added to a peer's timeout, for its untimed imports and reading


class BenchmarkRunner:
    def __init__(self, work_directory, data_directory, name_patterns):
        self.work_directory, self.data_directory, self.name_patterns = work_directory, data_directory, name_patterns
        self.results = {}  # of this run only
        self.meter = Meter(work_directory)
        self.spark = self.meter.spark

    def record_measurement(self, name, measurement):
        """Save at once, so that an interrupted run keeps its completed measurements."""
        measurement = measurement | {"cpu": read_cpu_model()} if "seconds" in measurement else measurement
        self.results[name] = measurement
        save_results(self.results, self.work_directory / "results.json")
        save_results(load_results() | {name: measurement})
        print(name, round_floats(measurement), flush=True)

    def is_selected(self, name):
        return any(fnmatch(name, pattern) for pattern in self.name_patterns or ["*"])

    def get_table_path(self, table):
        if table in (*SHAPES, RAW_TRANSACTIONS, PREPARED_TRANSACTIONS):
            return ensure_table(self.work_directory, table)
        return str(self.data_directory / f"{table}.parquet")

    def read_table(self, table):
        return self.spark.read.parquet(self.get_table_path(table))

    def time_operation(self, operation, table, function, repeat_count=1):
        """Time reading `table` and calling `function` with the DataFrame."""
        if self.is_selected(name := f"{operation} | {table}"):
            row_count = self.read_table(table).count()
            measurement = self.meter.measure_fastest(lambda: function(self.read_table(table)), row_count, repeat_count)
            self.record_measurement(name, measurement)

    def time_peer(self, operation, table, function_name, *args, timeout=None):
        if self.is_selected(name := f"{operation} | {table}"):
            path = self.get_table_path(table)
            self.record_measurement(name, run_in_subprocess(function_name, path, *args, timeout=timeout))

    def time_sampler(self, step, table, repeat_count=1, **params):
        def resample_table(df):
            sampler = STEPS[step](**params)
            self.meter.write_output(sampler.fit_resample(df))
            sampler.release()
            strategies = sorted({search.route for search in sampler.report_.searches})
            return {"recall": sampler.report_.recall, "execution_strategy": "+".join(strategies)}

        self.time_operation(STEPS[step].__name__, table, resample_table, repeat_count)

    def time_smote_output_copy(self, table, repeat_count=1):
        """Call it directly after `time_sampler("smote", table)`, whose output it reads."""
        if not self.is_selected(f"copy of SMOTE's output | {table}"):
            return
        if not self.is_selected(f"SMOTE | {table}"):
            self.meter.write_output(im.SMOTE().fit_resample(self.read_table(table)))
        shutil.rmtree(smote_path := str(self.work_directory / "grown"), ignore_errors=True)
        Path(self.meter.output_path).rename(smote_path)

        def copy_output(_):
            self.meter.write_output(self.spark.read.parquet(smote_path))

        self.time_operation("copy of SMOTE's output", table, copy_output, repeat_count)

    def time_job(self, operation, table, job, *flags, input_path=None, repeat_count=1):
        """Time a job in this session, with its report. Its input is `table` unless `input_path` is given."""
        args = [job, "--input", input_path or self.get_table_path(table), "--mode", "overwrite", *flags]

        def run_job(_):
            with redirect_stdout(io.StringIO()):
                if exit_status := cli.main(args):
                    raise RuntimeError(f"{args} exited with status {exit_status}.")

        self.time_operation(operation, table, run_job, repeat_count)

    def time_rebalance_and_copy(self, steps, table, repeat_count):
        """Time the rebalance job, and then a copy of its output."""
        output_path = str(self.work_directory / "job")
        flags = "--steps", steps, "--output", output_path

        def copy_output(_):
            self.meter.write_output(self.spark.read.parquet(output_path))

        if self.is_selected(f"{steps} job | {table}"):
            self.time_job(f"{steps} job", table, "rebalance", *flags, repeat_count=repeat_count)
            self.time_operation(f"copy of the {steps} job's output", table, copy_output, repeat_count)

    def time_bagging(self, table, repeat_count=1, **params):
        def fit_model(df):
            return {"oob_ap": im.BalancedBaggingClassifier(**params).fit(df).metrics_.average_precision}

        self.time_operation("BalancedBaggingClassifier", table, fit_model, repeat_count)

    def run_warmup(self):
        df = self.read_table("200k")
        for sampler in (im.TomekLinks(), im.SMOTE()):
            self.meter.write_output(sampler.fit_resample(df))
        im.BalancedBaggingClassifier(n_estimators=2).fit(df)


def run_in_subprocess(function_name, *args, timeout=None):
    """Call a function of in_memory.py in a new process, so that it uses neither the driver's memory nor its threads."""
    command = [sys.executable, Path(__file__).with_name("in_memory.py"), function_name, *args]
    try:
        return json.loads(subprocess.check_output(command, timeout=timeout and timeout + PEER_STARTUP_SECONDS))
    except subprocess.TimeoutExpired:
        return {"seconds": timeout, "stopped": True}


def benchmark_resampling(runner):
    meter = runner.meter
    runner.time_operation("copy", "1m", meter.write_output, 2)
    runner.time_sampler("tomek", "1m", 2)
    runner.time_sampler("random_under", "1m", 2)
    runner.time_sampler("smote", "1m", 2)
    runner.time_smote_output_copy("1m", 2)
    runner.time_peer("FAISS exact Tomek", "1m", "prepare_faiss_tomek")
    runner.time_rebalance_and_copy("tomek,smote", "1m", 2)
    runner.time_rebalance_and_copy("smote", WIDE_TABLE, 2)
    peer_path = str(runner.work_directory / "peer.parquet")
    runner.time_peer("pandas + imbalanced-learn SMOTE", WIDE_TABLE, "prepare_imblearn_smote_with_io", peer_path)


def benchmark_neighbors(runner):
    meter = runner.meter

    def time_search(operation, row_selection, table, search, repeat_count=1):
        if runner.is_selected(name := f"{operation}, {row_selection} | {table}"):
            df = runner.read_table(table)
            df = df.where("label = 1").drop("label").cache() if row_selection == "minority" else df.drop("label")
            measurement = meter.measure_fastest(lambda: meter.write_output(search(df)), df.count(), repeat_count)
            recall = run_in_subprocess("compute_recall", runner.get_table_path(table), meter.output_path, row_selection)
            runner.record_measurement(name, measurement | recall)
            df.unpersist()

    time_search("nearest_neighbors", "minority", "1m", im.nearest_neighbors, 3)
    time_search("nearest_neighbors", "minority", "noise", im.nearest_neighbors)
    time_search("Spark ML LSH join", "minority", "1m", spark_peers.search_by_lsh_join)
    time_search("nearestByJoin", "minority", "1m", spark_peers.search_by_nearest_by_join)
    time_search("nearest_neighbors", "all rows", "1m", im.nearest_neighbors)
    runner.time_peer("FAISS IVF, all rows", "1m", "prepare_faiss_ivf")


def benchmark_learners(runner):
    write_output = runner.meter.write_output
    for estimator in (im.BalancedBaggingClassifier(), im.FocalLogisticRegression()):
        if runner.is_selected(f"fit {type(estimator).__name__} | 1m"):
            time_learner(runner, type(estimator).__name__, estimator)
    if runner.is_selected(name := "fit xgboost.spark | 1m"):
        rounds = run_in_subprocess("find_best_xgboost_rounds", runner.get_table_path("1m"))
        pipeline = spark_peers.build_pipeline("xgboost.spark", runner.read_table("1m"), 0.01, rounds["rounds"])
        time_learner(runner, "xgboost.spark", pipeline)
        runner.record_measurement(name, runner.results[name] | rounds)
    runner.time_peer("fit CatBoost", "1m", "prepare_catboost")
    for name in ("Spark ML logistic", "Spark ML forest"):
        if runner.is_selected(f"fit {name} | 1m"):
            time_learner(runner, name, spark_peers.build_pipeline(name, runner.read_table("1m"), 0.01))

    def select_scores(df):
        return df.selectExpr("label", "1 / (1 + exp(-f0)) as probability")

    def write_focal_loss(df):
        write_output(select_scores(df).select(im.focal_loss("probability", "label")))

    runner.time_operation("evaluate", "1m", lambda df: im.evaluate(select_scores(df)), 2)
    runner.time_operation("focal_loss", "1m", write_focal_loss, 2)
    runner.time_operation("ClassWeighter", "1m", lambda df: write_output(im.ClassWeighter().fit(df).transform(df)))
    runner.time_operation("stratified_folds", "1m", lambda df: write_output(im.stratified_folds(df)))


def time_learner(runner, name, estimator):
    """Fit on four fifths of the table, score all of it, and compute the average precision on the other fifth."""
    model = estimator.fit(runner.read_table("10k"))  # an untimed warmup

    def fit_model(df):
        nonlocal model
        model = estimator.fit(df.where("id % 5 > 0"))

    def write_scores(df):
        runner.meter.write_output(model.transform(df).select("id", "label", "probability", "prediction"))

    runner.time_operation(f"fit {name}", "1m", fit_model, 1 if "forest" in name else 2)
    runner.time_operation(f"score {name}", "1m", write_scores, 2)
    if not runner.is_selected(f"score {name} | 1m"):
        write_scores(runner.read_table("1m"))
    average_precision = run_in_subprocess("compute_average_precision", runner.meter.output_path)
    runner.record_measurement(f"fit {name} | 1m", runner.results[f"fit {name} | 1m"] | average_precision)


def benchmark_transactions(runner):
    for table in (RAW_TRANSACTIONS, PREPARED_TRANSACTIONS):
        runner.time_operation("copy", table, runner.meter.write_output, 2)
        if runner.is_selected(f"fit BalancedBaggingClassifier | {table}"):
            time_bagging_on_early_rows(runner, table)
    runner.time_sampler("tomek", RAW_TRANSACTIONS, 2)
    runner.time_sampler("smote", RAW_TRANSACTIONS, 2)
    runner.time_smote_output_copy(RAW_TRANSACTIONS, 2)


def time_bagging_on_early_rows(runner, table):
    """Fit on all files but the last, score the whole table, and compute the average precision on the last file."""
    *early_paths, late_path = sorted(map(str, Path(runner.get_table_path(table)).glob("*.parquet")))
    read_parquet, model = runner.spark.read.parquet, None

    def fit_model():
        nonlocal model
        model = im.BalancedBaggingClassifier().fit(read_parquet(*early_paths))
        return {"oob_ap": model.metrics_.average_precision}

    def write_scores(df):
        runner.meter.write_output(model.transform(df).select("label", "probability", "prediction"))

    measurement = runner.meter.measure_fastest(fit_model, read_parquet(*early_paths).count(), 2)
    measurement["ap"] = im.evaluate(model.transform(read_parquet(late_path))).average_precision
    runner.record_measurement(f"fit BalancedBaggingClassifier | {table}", measurement)
    runner.time_operation("score BalancedBaggingClassifier", table, write_scores, 2)


def benchmark_samplers(runner):
    numeric_steps = [step for step in STEPS if step not in ("smotenc", "smoten")]
    remaining_steps = [step for step in numeric_steps if step not in ("tomek", "smote", "random_under")]
    for table, steps, repeat_count in (
        ("10k", numeric_steps, 3),
        ("50k", FULL_SEARCH_STEPS, 1),
        ("200k", FULL_SEARCH_STEPS, 1),
        ("1m", remaining_steps, 1),
    ):
        for step in steps:
            runner.time_sampler(step, table, repeat_count)
    for class_name in ("TomekLinks", "SMOTE"):
        runner.time_peer(f"imbalanced-learn {class_name}", "10k", "prepare_imblearn_sampler", class_name)


def benchmark_shapes(runner):
    for table in VARIANTS:
        params = {"group_cols": ["group"]} if "groups" in table else {}
        excluded = {"exclude_cols": [f"d{index}" for index in range(200)]} if "carried" in table else {}
        params |= excluded
        runner.time_operation("copy", table, runner.meter.write_output)
        runner.time_sampler("tomek", table, **params)
        runner.time_sampler("smote", table, sampling_strategy=0.05 if "classes" in table else "auto", **params)
        runner.time_bagging(table, **excluded)


def benchmark_interfaces(runner):
    """Time the jobs, with their reports: in this session, over Spark Connect, and in a new process with its own JVM."""
    connect_environment = {"SPARK_REMOTE": f"sc://127.0.0.1:{runner.meter.connect_port}"}
    model_path, output_path = str(runner.work_directory / "model"), str(runner.work_directory / "job")
    flags_by_job = {
        "rebalance": ["--steps", "tomek,smote", "--output", output_path],
        "train": ["--model", model_path, *FIRST_FIT_FLAGS],
        "score": ["--model", model_path, "--output", output_path],
    }
    for table in ("10k", "1m"):
        for job, flags in flags_by_job.items():
            args = [job, "--input", runner.get_table_path(table), "--mode", "overwrite", *flags]
            runner.time_job(f"{job} job, Python", table, job, *flags)
            for interface, environment in (("Connect", connect_environment), ("command line", {})):
                if runner.is_selected(name := f"{job} job, {interface} | {table}"):
                    command, start_time = [sys.executable, "-m", "imbal_spark", *args], time.perf_counter()
                    subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)
                    runner.record_measurement(name, {"seconds": time.perf_counter() - start_time})


def benchmark_quality(runner):
    """Each model is selected by its own name, as in `--only 'CatBoost | adult'`."""

    def measure_models(prefix, task, model_names, measure_model):
        for model_name in model_names:
            if runner.is_selected(f"{model_name} | {task}"):
                metrics = measure_model(runner.spark, runner.get_table_path(task), runner.work_directory, model_name)
                runner.record_measurement(prefix + task, load_results().get(prefix + task, {}) | {model_name: metrics})

    for task in PUBLIC_TASKS:
        measure_models(QUALITY_PREFIX, task, [*quality.ESTIMATORS, *PEERS], quality.measure_ranking)
    for task in SIMULATED_TASKS:
        measure_models(QUALITY_PREFIX, task, ["BalancedBaggingClassifier", *LARGE_TABLE_PEERS], quality.measure_ranking)
    for task in MULTICLASS_TASKS:
        measure_models(MULTICLASS_PREFIX, task, quality.MULTICLASS_MODELS, quality.measure_predictions)


def benchmark_calibration(runner):
    for table in calibration.TABLES:
        if runner.is_selected(name := CALIBRATION_PREFIX + table):
            ratios = calibration.measure_table(runner.spark, runner.data_directory, runner.work_directory, table)
            runner.record_measurement(name, ratios)


def benchmark_real_tables(runner):
    for table in ("kdd99", "creditcard", "covertype", "nyc_flights", "give_me_some_credit"):
        runner.time_sampler("tomek", table)
        runner.time_sampler("smote", table, sampling_strategy=0.05 if table == "kdd99" else "auto")
        runner.time_bagging(table)
    runner.time_operation("compare", "creditcard", lambda df: {"verdict": im.compare(df).verdict})


def time_bagging_on_prefix(runner, table):
    """Both tables start with the same rows, so the first 200,000 are the test rows of both models."""
    if runner.is_selected(name := f"BalancedBaggingClassifier | {table}"):
        df, models = runner.read_table(table), []
        training, test = df.where("id >= 200000"), df.where("id < 200000")
        measurement = runner.meter.measure_fastest(
            lambda: models.append(im.BalancedBaggingClassifier().fit(training)), training.count()
        )
        runner.record_measurement(name, measurement | {"ap": im.evaluate(models[0].transform(test)).average_precision})


def benchmark_growth(runner):
    for table in ("1m", "10m"):
        time_bagging_on_prefix(runner, table)
    for step in GROWTH_STEPS:
        for table in ("1m x 12", "10m x 12"):
            runner.time_sampler(step, table, **({"sampling_strategy": 0.05} if step == "smote" else {}))


def benchmark_nightly(runner):
    """Rebalance a table, train on the result, and score the table. The largest table has 11 GB."""
    balanced_path, model_path, scores_path = (str(runner.work_directory / name) for name in ("job", "model", "scores"))
    rebalance_flags = "--steps", "tomek,smote", "--set", "smote.sampling_strategy=0.05", "--output", balanced_path
    for table in NIGHTLY_TABLES:
        runner.time_job("nightly rebalance", table, "rebalance", *rebalance_flags)
        runner.time_job(
            "nightly train", table, "train", "--model", model_path, *FIRST_FIT_FLAGS, input_path=balanced_path
        )
        runner.time_job("nightly score", table, "score", "--model", model_path, "--output", scores_path)


def benchmark_production(runner):
    """A small table's model has extra trees and a linear learner, and a large table's has deeper boosting."""

    def time_model(table):
        model, write_output = (
            im.BalancedBaggingClassifier().fit(df := runner.read_table(table)),
            runner.meter.write_output,
        )
        runner.record_measurement(SERVING_PREFIX + table, production.measure_latency(model, df))
        runner.time_operation("transform", table, lambda df: write_output(model.transform(df)), 2)
        runner.time_operation("explain_predictions", table, lambda df: write_output(model.explain_predictions(df)), 2)
        runner.time_operation("compute_drift", table, lambda df: {"alerts": model.compute_drift(df).alert_count})

    for table in PRODUCTION_TABLES:
        if runner.is_selected(SERVING_PREFIX + table):
            time_model(table)
    for table in production.REASON_TABLES:
        if runner.is_selected(name := REASONS_PREFIX + table):
            runner.record_measurement(name, production.measure_agreement(runner.read_table(table)))


def benchmark_imblearn(runner):
    """These are slow and independent of this package, so a stored result is replaced only if --only selects it."""
    cases = [(STEPS[step].__name__, table, 180) for table in ("50k", "200k") for step in FULL_SEARCH_STEPS]
    for class_name, table, timeout in [*cases, ("TomekLinks", "1m", None)]:
        operation = f"imbalanced-learn {class_name}"
        if runner.name_patterns or f"{operation} | {table}" not in load_results():
            runner.time_peer(operation, table, "prepare_imblearn_sampler", class_name, timeout=timeout)


GROUPS = {
    "resampling": benchmark_resampling,
    "neighbors": benchmark_neighbors,
    "learners": benchmark_learners,
    "transactions": benchmark_transactions,
    "samplers": benchmark_samplers,
    "shapes": benchmark_shapes,
    "interfaces": benchmark_interfaces,
    "quality": benchmark_quality,
    "calibration": benchmark_calibration,
    "real": benchmark_real_tables,
    "growth": benchmark_growth,
    "nightly": benchmark_nightly,
    "production": benchmark_production,
    "imblearn": benchmark_imblearn,
}
PUBLIC_DATA_GROUPS = {"quality", "calibration", "real", "production"}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument(
        "--data",
        type=Path,
        help="the public tables, as NAME.parquet; needed by quality, calibration, real and production",
    )
    parser.add_argument(
        "--work", type=Path, default=Path("out/bench"), help="for the generated tables and this run's results.json"
    )
    parser.add_argument("--only", action="append", help="measure only the names that match, such as 'SMOTE | *'")
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="print each time divided by that in this earlier results.json"
    )
    args = parser.parse_args()
    args.groups = args.groups or [group for group in GROUPS if args.data or group not in PUBLIC_DATA_GROUPS]
    for group in args.groups:
        if group not in GROUPS:
            parser.error(f"unknown group {group!r}; choose from {', '.join(GROUPS)}")
        if group in PUBLIC_DATA_GROUPS and not args.data:
            parser.error(f"the group {group!r} requires --data")
    return args


def main():
    args = parse_arguments()
    baseline = load_results(args.baseline) if args.baseline else None  # first, because this run may overwrite it
    args.work.mkdir(parents=True, exist_ok=True)
    runner = BenchmarkRunner(args.work.resolve(), args.data, args.only)
    if set(args.groups) - {"quality", "calibration", "imblearn"}:  # those do not time Spark
        runner.run_warmup()
    for group in args.groups:
        GROUPS[group](runner)
    if baseline is not None:
        print(format_baseline_ratios(runner.results, baseline))
    publish_results(load_results())


if __name__ == "__main__":
    main()
