"""The mean score on untouched rows, divided by their prior, of models that are trained on a sampler's stored output."""

import shutil

import pandas as pd
from sklearn.model_selection import train_test_split

import imbal_spark
from imbal_spark.sampling.registry import STEPS

TABLES = ("telco_churn", "bank_marketing", "phoneme", "mammography")
STEP_NAMES = ("tomek", "enn", "ncr", "smote_enn", "smote", "random_under")
MAX_ROWS = 16_000


def measure_table(spark, data_directory, work_directory, table):
    """Return the ratio by step, or None where the fit is refused."""
    frame = pd.read_parquet(data_directory / f"{table}.parquet")
    frame["label"] = (frame.label == frame.label.value_counts().index[-1]).astype(int)
    frame = frame.sample(min(len(frame), MAX_ROWS), random_state=0)
    train, test = train_test_split(frame, test_size=0.5, stratify=frame.label, random_state=0)
    train.to_parquet(source_path := str(work_directory / "calibration.parquet"), index=False)
    ratios = dict.fromkeys(STEP_NAMES)
    for step in STEP_NAMES:
        shutil.rmtree(path := str(work_directory / "resampled"), ignore_errors=True)
        STEPS[step]().fit_resample(spark.read.parquet(source_path)).write.csv(path, header=True)
        resampled = spark.read.csv(path, header=True, inferSchema=True)
        try:
            model = imbal_spark.BalancedBaggingClassifier(n_estimators=4).fit(resampled)
        except imbal_spark.ImbalSparkError as error:
            print(f"{table}, {step}: {error}")
        else:
            ratios[step] = model.predict_proba(test)[:, 1].mean() / test.label.mean()
    return ratios
