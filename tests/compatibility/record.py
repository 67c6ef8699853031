"""Write the fixtures and the recorded outputs with the imbal_spark that is on the path, through public names only.

    cd RELEASE_CHECKOUT && PYTHONPATH=$PWD python /path/to/record.py OUTPUT_DIRECTORY

The tests import the cases from this module, and compare the current code's results with `format_1`, which commit
94a9838 wrote. Never write that directory with later code: give a new format a new directory.
"""

import argparse
import datetime as dt
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.param import Params
from pyspark.sql import SparkSession
from sklearn.naive_bayes import GaussianNB

import imbal_spark as imbal

FIXTURE_DIRECTORY = Path(__file__).parent / "format_1"
ROW_COUNT = 360
SCORED_ROW_COUNT = 60
DATES = ("2024-01-01", "2024-01-02", "2024-01-03")
FEATURES = ["amount", "risk", "visits", "channel", "is_member"]
BINARY_PARAMS = {"id_col": "id", "exclude_cols": ["day", "tier"], "random_state": 7}
MULTICLASS_PARAMS = {**BINARY_PARAMS, "exclude_cols": ["day", "label"], "label_col": "tier"}
SMALL_BOOSTER = {"num_iterations": 12, "num_leaves": 4}


def create_input_table():
    """Return a table with nulls, an integer key, a text key, categories, a date, and labels of 2 and 3 classes."""
    generator = random.Random(0)

    def draw_value(mean):
        return round(mean + 2 * (sum(generator.random() for _ in range(3)) - 1.5), 4)

    def draw_null(value, fraction):
        return None if generator.random() < fraction else value

    rows = []
    for index in range(ROW_COUNT):
        label, is_silver = int(index % 7 == 0), index % 7 in (1, 2)
        rows.append(
            {
                "id": index + 1,
                "order_key": f"order-{index * 37 % 1000:03d}",
                "day": dt.date.fromisoformat(DATES[index % 3]),
                "amount": draw_null(draw_value(10 + 1.2 * label - is_silver), 0.06),
                "risk": draw_value(1.4 * label),
                "visits": draw_null(int(draw_value(4 + is_silver)), 0.04),
                "channel": draw_null(["web", "shop", "phone"][int(generator.random() * (3 - label))], 0.05),
                "is_member": generator.random() < 0.6 - 0.3 * label,
                "tier": "gold" if label else "silver" if is_silver else "basic",
                "label": label,
            }
        )
    return pa.Table.from_pylist(rows)


def read_input(spark, directory):
    return spark.read.parquet(str(directory / "input.parquet"))


def create_samplers():
    """Return every sampler by case name. Together the cases cover groups, weights, provenance and three classes."""
    binary, multiclass = BINARY_PARAMS, MULTICLASS_PARAMS
    return {
        "random_over": imbal.RandomOverSampler(sampling_strategy=0.4, provenance=True, **binary),
        "random_under": imbal.RandomUnderSampler(group_cols=["day"], weight_col="sample_weight", **multiclass),
        "smote": imbal.SMOTE(sampling_strategy=0.5, group_cols=["day"], provenance=True, **binary),
        "smotenc": imbal.SMOTENC(categorical_features=["visits"], k_neighbors=3, **multiclass),
        "smoten": imbal.SMOTEN(sampling_strategy=0.3, feature_cols=["visits", "channel", "is_member"], **binary),
        "borderline_smote": imbal.BorderlineSMOTE(sampling_strategy=0.4, kind="borderline-2", **binary),
        "adasyn": imbal.ADASYN(sampling_strategy=0.4, scale=None, **binary),
        "tomek": imbal.TomekLinks(**multiclass),
        "enn": imbal.EditedNearestNeighbours(weight_col="sample_weight", **binary),
        "repeated_enn": imbal.RepeatedEditedNearestNeighbours(max_iter=3, **binary),
        "allknn": imbal.AllKNN(**binary),
        "ncr": imbal.NeighbourhoodCleaningRule(**binary),
        "nearmiss": imbal.NearMiss(sampling_strategy=0.5, **binary),
        "smote_tomek": imbal.SMOTETomek(smote=imbal.SMOTE(sampling_strategy=0.4, k_neighbors=3), **binary),
        "smote_enn": imbal.SMOTEENN(
            sampling_strategy=0.4, enn=imbal.EditedNearestNeighbours(kind_sel="mode"), **binary
        ),
    }


TABLE_FUNCTIONS = {
    "nearest_neighbors": lambda df: imbal.nearest_neighbors(df, feature_cols=FEATURES, k=3),
    "folds": lambda df: imbal.stratified_folds(df, label_col="tier", n_splits=4, random_state=7).select("id", "fold"),
    "grouped_folds": lambda df: imbal.stratified_folds(df, n_splits=3, group_cols=["day", "channel"], random_state=7),
    "split_test_rows": lambda df: imbal.stratified_split(df, test_size=0.3, random_state=7)[1].select("id"),
}


def create_boosted_classifier(**params):
    return imbal.BoostedClassifier(estimator_params=SMALL_BOOSTER, **BINARY_PARAMS, **params)


# Functions, because Spark's own estimators cannot be created before the session.
ESTIMATOR_FACTORIES = {
    "bagging": lambda: imbal.BalancedBaggingClassifier(n_estimators=3, estimator_params=SMALL_BOOSTER, **BINARY_PARAMS),
    "multiclass_bagging": lambda: imbal.BalancedBaggingClassifier(
        estimator="lightgbm", n_estimators=3, estimator_params=SMALL_BOOSTER, **MULTICLASS_PARAMS
    ),
    "pickled_learner": lambda: imbal.BalancedBaggingClassifier(estimator=GaussianNB(), n_estimators=3, **BINARY_PARAMS),
    "boosted": lambda: create_boosted_classifier(loss="focal", alpha="sqrt"),
    "multiclass_logistic": lambda: imbal.FocalLogisticRegression(**MULTICLASS_PARAMS),
    "resampled": lambda: imbal.ResampledClassifier(
        imbal.SMOTETomek(sampling_strategy=0.4, smote=imbal.SMOTE(k_neighbors=3), random_state=7),
        imbal.FocalLogisticRegression(**BINARY_PARAMS),
    ),
    "calibrated": lambda: imbal.CalibratedClassifier(LogisticRegression(maxIter=3), min_recall=0.7, random_state=7),
    "class_weighter": lambda: imbal.ClassWeighter(label_col="tier", class_weight="effective", beta=0.99),
    "pipeline": lambda: Pipeline(
        stages=[imbal.ClassWeighter(class_weight="sqrt"), create_boosted_classifier(weight_col="class_weight")]
    ),
}
# The extra trees of "bagging" would take most of the size budget, and tests/ml/stored has such a model.
STORED_MODELS = [name for name in ESTIMATOR_FACTORIES if name != "bagging"]


def create_unfitted_stages():
    """Return stages that, with those that they wrap, include every estimator, evaluator and sampler class."""
    bagging = imbal.BalancedBaggingClassifier(n_estimators=4, costs=[1, 5], estimator_params=SMALL_BOOSTER)
    samplers = [*create_samplers().values(), imbal.RandomUnderSampler(sampling_strategy={0: 100})]
    return {
        "all_samplers": imbal.CalibratedClassifier(imbal.ResampledClassifier(samplers, bagging), holdout=0.3),
        "resampled": ESTIMATOR_FACTORIES["resampled"](),
        "boosted": ESTIMATOR_FACTORIES["boosted"](),
        "class_weighter": imbal.ClassWeighter(class_weight={0: 1.0, 1: 4.0}),
        "imbalance_evaluator": imbal.ImbalanceEvaluator(metric="mcc"),
        "focal_loss_evaluator": imbal.FocalLossEvaluator(gamma=1.5),
    }


def describe_params(value):
    """Return the class and the parameters of a stage or a sampler, recursively, as JSON values."""
    if hasattr(value, "fit_resample"):
        params = value.get_params()
    elif isinstance(value, Params):
        params = {param.name: item for param, item in value.extractParamMap().items()}
    elif isinstance(value, dict):
        return {repr(key): describe_params(item) for key, item in value.items()}
    else:
        return list(map(describe_params, value)) if isinstance(value, list) else value
    return {"class": type(value).__name__, **{name: describe_params(params[name]) for name in sorted(params)}}


def prepare_model_input(name, df):
    """Add the vector column that the Spark ML classifier of the case "calibrated" reads."""
    assembler = VectorAssembler(inputCols=["risk", "is_member"], outputCol="features")
    return assembler.transform(df) if name == "calibrated" else df


def compute_model_outputs(name, model, df):
    """Return the columns that `model` adds to the first SCORED_ROW_COUNT rows, and its public fitted attributes."""
    df = prepare_model_input(name, df).where(f"id <= {SCORED_ROW_COUNT}")
    scored = model.transform(df)
    rows = sorted(scored.collect(), key=lambda row: row.id)
    columns = [column for column in scored.columns if column not in df.columns]
    outputs = {column: np.array([row[column] for row in rows]).tolist() for column in columns}
    stage = model.stages[-1] if isinstance(model, PipelineModel) else model
    attributes = ("classes_", "pos_label_", "threshold_", "weights_", "n_iter_", "bag_counts_", "feature_importances_")
    outputs |= {attribute: getattr(stage, attribute) for attribute in attributes if hasattr(stage, attribute)}
    if metrics := getattr(stage, "metrics_", None):
        outputs["metrics_"] = {metric: getattr(metrics, metric) for metric in ("average_precision", "brier", "roc_auc")}
    return outputs


def collect_rows(df):
    """Return the rows as dicts, in an order that depends on neither the partitioning nor floating-point values."""
    rows = [row.asDict() for row in df.collect()]
    return sorted(rows, key=lambda row: (row["id"], row.get("rank", 0)))


def create_rebalance_config(target_format, input_path, output_path, run_date):
    """Return the config that writes the slice `run_date` of the "parquet" or the "csv" target."""
    steps = {"random_under": {"sampling_strategy": 0.35}, "smote": {"sampling_strategy": 0.6}}
    if target_format == "parquet":
        steps = {"enn": {"kind_sel": "mode"}, **steps}
    return {
        "seed": 7,
        "steps": list(steps),
        "step": steps,
        "input": {"path": str(input_path)},
        "output": {"path": str(output_path), "format": target_format},
        "slice": {"date_col": "day", "run_date": run_date},
        "columns": {"label": "label", "id": "id", "exclude": ["tier"]},
        "report": {"html": False},
    }


def compute_trained_prior(spark, table_path, directory):
    """Train on the rebalanced Parquet table at `table_path`, and return the mean score of the input's rows."""
    model = imbal.FocalLogisticRegression(**BINARY_PARAMS).fit(spark.read.parquet(str(table_path)))
    return float(model.predict_proba(pq.read_table(directory / "input.parquet").to_pandas())[:, 1].mean())


def get_library_versions():
    return {name: version(name) for name in ("lightgbm", "numpy", "pyspark", "scikit-learn", "scipy")}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_rows(path, df):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(collect_rows(df)).replace_schema_metadata({"schema": df.schema.simpleString()})
    pq.write_table(table, path, compression="zstd", write_statistics=False, use_dictionary=False)


def write_table_outputs(spark, directory):
    df = read_input(spark, directory)
    for name, sampler in create_samplers().items():
        write_rows(directory / "outputs" / f"{name}.parquet", sampler.fit_resample(df))
    for name, function in TABLE_FUNCTIONS.items():
        write_rows(directory / "outputs" / f"{name}.parquet", function(df))


def write_models(spark, directory):
    df = read_input(spark, directory)
    for name, create_estimator in ESTIMATOR_FACTORIES.items():
        model = create_estimator().fit(prepare_model_input(name, df))
        write_json(directory / "scores" / f"{name}.json", compute_model_outputs(name, model, df))
        if name in STORED_MODELS:
            model.save(str(directory / "models" / name))
    stages = create_unfitted_stages()
    for name, stage in stages.items():
        stage.save(str(directory / "unfitted" / name))
    write_json(directory / "unfitted_params.json", {name: describe_params(stage) for name, stage in stages.items()})


def write_job_outputs(spark, directory):
    """Write the targets with all DATES but the last, and record the rows that the last slice adds to a copy."""
    input_path = directory / "input.parquet"
    for target_format in ("parquet", "csv"):
        target = directory / "targets" / target_format
        for run_date in DATES[:-1]:
            imbal.run_job("rebalance", create_rebalance_config(target_format, input_path, target, run_date), spark)
        copy = shutil.copytree(target, directory / "copy")
        imbal.run_job("rebalance", create_rebalance_config(target_format, input_path, copy, DATES[-1]), spark)
        write_rows(directory / "outputs" / f"{target_format}_target.parquet", read_target(spark, target_format, copy))
        shutil.rmtree(copy)
    config = {
        "input": {"path": str(input_path)},
        "output": {"path": str(directory / "comparison")},
        "columns": {"label": "label", "id": "id", "exclude": ["tier"]},
        "compare": {"learners": ["linear"], "strategies": ["none", "threshold", "smote"], "n_splits": 2},
        "report": {"html": False},
    }
    imbal.run_job("compare", config, spark)
    shutil.move(directory / "comparison" / "recommended.toml", directory / "conf")
    shutil.rmtree(directory / "comparison")


def read_target(spark, target_format, path):
    """Read a target with Spark's own reader. CSV cells stay text, so that their formatting is compared too."""
    return spark.read.format(target_format).option("header", True).load(str(path))


def remove_machine_details(directory):
    """Delete Hadoop's checksum files, and make the paths in reports and configs relative to `directory`."""
    for path in list(directory.rglob("*.crc")):
        path.unlink()
    for path in [*directory.glob("targets/*/_reports/*.json"), directory / "conf" / "recommended.toml"]:
        path.write_text(path.read_text().replace(f"file:{directory}/", "").replace(f"{directory}/", ""))


def create_session(directory):
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, OMP_WAIT_POLICY="passive")
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=512m",
        "spark.sql.shuffle.partitions": "4",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.warehouse.dir": str(directory / "warehouse"),
    }
    return SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()


def validate_release(spark, checkout):
    """Exit unless the driver and the workers both import imbal_spark from `checkout`."""
    worker_file = spark.sparkContext.parallelize([0], 1).map(lambda _: __import__("imbal_spark").__file__).first()
    print(f"driver: {imbal.__file__}\nworker: {worker_file}")
    if not all(Path(file).resolve().is_relative_to(checkout) for file in (imbal.__file__, worker_file)):
        sys.exit(f"imbal_spark must be imported from the working directory {checkout}. Set PYTHONPATH to it.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path, help="must not exist")
    output_directory, checkout = parser.parse_args().output_directory, Path.cwd()
    if output_directory.exists():
        parser.error(f"output_directory {output_directory} exists")
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    with tempfile.TemporaryDirectory() as temporary_directory:
        spark = create_session(Path(temporary_directory))
        validate_release(spark, checkout)
        directory = Path(temporary_directory).resolve() / "fixtures"
        shutil.copytree(checkout / "conf", directory / "conf")
        pq.write_table(create_input_table(), directory / "input.parquet")
        write_table_outputs(spark, directory)
        write_models(spark, directory)
        write_job_outputs(spark, directory)
        prior = compute_trained_prior(spark, directory / "targets" / "parquet", directory)
        manifest = {"commit": commit, "versions": get_library_versions(), "trained_prior": prior}
        write_json(directory / "manifest.json", manifest)
        spark.stop()
        remove_machine_details(directory)
        shutil.copytree(directory, output_directory)


if __name__ == "__main__":
    main()
