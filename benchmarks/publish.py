"""Generates docs/benchmarks.md, docs/speed.png and the README's headline figures from benchmarks/results.json.

A row, a sentence or a section is omitted if a measurement that it needs is missing.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from markdown_tables import format_section, wrap_text
from matplotlib.figure import Figure
from publish_quality import (
    BAGGING,
    format_large_tables,
    format_multiclass_tables,
    format_public_tables,
    format_quality_targets,
    list_values,
)
from quality_tasks import LARGE_TASKS, PUBLIC_TASKS
from results import CALIBRATION_PREFIX, CORE_COUNT, REASONS_PREFIX, SERVING_PREFIX, load_results
from tables import PREPARED_TRANSACTIONS, PRODUCTION_TABLES, RAW_TRANSACTIONS, WIDE_TABLE

ROOT = Path(__file__).parents[1]
START_MARKER, END_MARKER = "<!-- benchmarks:start -->", "<!-- benchmarks:end -->"
FULL_SEARCH_SAMPLERS = (
    "EditedNearestNeighbours",
    "RepeatedEditedNearestNeighbours",
    "AllKNN",
    "NeighbourhoodCleaningRule",
    "SMOTETomek",
    "SMOTEENN",
)


@dataclass(frozen=True)
class Comparison:
    """Two measurements by name. The ratio is a speedup over `reference`, or with `is_slowdown` its inverse."""

    name: str
    reference: str
    target: float | None = None  # the minimum speedup, or the maximum slowdown
    is_slowdown: bool = False

    def compute_ratio(self, results):
        seconds, reference_seconds = results[self.name]["seconds"], results[self.reference]["seconds"]
        return seconds / reference_seconds if self.is_slowdown else reference_seconds / seconds

    def format_factor(self, results):
        return f"{format_timeout_prefix(results[self.reference])}{self.compute_ratio(results):.1f}x"

    def format_ratio(self, results):
        if not self.is_slowdown and (ratio := self.compute_ratio(results)) < 1:
            return f"{1 / ratio:.1f}x as long"
        return f"{self.format_factor(results)} {'as long' if self.is_slowdown else 'faster'}"

    def format_target(self, results):
        if self.target is None:
            return ""
        ratio = self.compute_ratio(results)
        is_met = ratio <= self.target if self.is_slowdown else ratio >= self.target
        return f"{self.target}x, {'met' if is_met else '**missed**'}"


JOB_VS_COPY = Comparison("tomek,smote job | 1m", "copy of the tomek,smote job's output | 1m", 3, is_slowdown=True)
TOMEK_VS_COPY = Comparison("TomekLinks | 1m", "copy | 1m", 2.5, is_slowdown=True)
TOMEK_VS_FAISS = Comparison("TomekLinks | 1m", "FAISS exact Tomek | 1m", 2)
SMOTE_VS_COPY = Comparison("SMOTE | 1m", "copy of SMOTE's output | 1m", 1.5, is_slowdown=True)
FIT_VS_XGBOOST = Comparison(f"fit {BAGGING} | 1m", "fit xgboost.spark | 1m", 2)
SCORE_VS_XGBOOST = Comparison(f"score {BAGGING} | 1m", "score xgboost.spark | 1m", 1, is_slowdown=True)
NIGHTLY_JOBS = ("nightly rebalance", "nightly train", "nightly score")
GROWTH_SAMPLERS = ("RandomUnderSampler", "SMOTE", "TomekLinks", "EditedNearestNeighbours")
COMPARISONS = [
    JOB_VS_COPY,
    TOMEK_VS_COPY,
    TOMEK_VS_FAISS,
    Comparison("TomekLinks | 1m", "imbalanced-learn TomekLinks | 1m", 200),
    SMOTE_VS_COPY,
    Comparison("RandomUnderSampler | 1m", "copy | 1m", 1, is_slowdown=True),
    Comparison(f"smote job | {WIDE_TABLE}", f"copy of the smote job's output | {WIDE_TABLE}", 1.2, is_slowdown=True),
    Comparison(f"smote job | {WIDE_TABLE}", f"pandas + imbalanced-learn SMOTE | {WIDE_TABLE}", 1),
    Comparison("compare | creditcard", "compare, release 0.1.0 | creditcard", 3),
    Comparison("nearest_neighbors, minority | 1m", "Spark ML LSH join, minority | 1m", 40),
    Comparison("nearest_neighbors, minority | 1m", "nearestByJoin, minority | 1m", 40),
    Comparison("nearest_neighbors, all rows | 1m", "FAISS IVF, all rows | 1m", 2),
    FIT_VS_XGBOOST,
    Comparison(f"fit {BAGGING} | 1m", "fit CatBoost | 1m", 2),
    Comparison(f"fit {BAGGING} | 1m", "fit Spark ML forest | 1m", 10),
    SCORE_VS_XGBOOST,
    *(
        Comparison(f"explain_predictions | {table}", f"transform | {table}", 3, is_slowdown=True)
        for table in PRODUCTION_TABLES
    ),
    Comparison("fit FocalLogisticRegression | 1m", "fit Spark ML logistic | 1m", 1),
    Comparison(f"{BAGGING} | 10m", f"{BAGGING} | 1m", 12, is_slowdown=True),
    *(Comparison(f"{name} | 10m x 12", f"{name} | 1m x 12", 11, is_slowdown=True) for name in GROWTH_SAMPLERS),
    *(Comparison(f"{name} | 100m x 12", f"{name} | 10m x 12", 12, is_slowdown=True) for name in NIGHTLY_JOBS),
    *(
        Comparison(f"{name} | {table}", f"imbalanced-learn {name} | {table}", target)
        for name in FULL_SEARCH_SAMPLERS
        for table, target in (("50k", None), ("200k", 5))
    ),
]
# The operation, its table, and the copy that it is compared with.
TRANSACTION_CASES = [
    *(
        (f"{action} {BAGGING}", table, "copy")
        for action in ("fit", "score")
        for table in (RAW_TRANSACTIONS, PREPARED_TRANSACTIONS)
    ),
    ("TomekLinks", RAW_TRANSACTIONS, "copy"),
    ("SMOTE", RAW_TRANSACTIONS, "copy of SMOTE's output"),
]
COLUMN_FORMATS = {
    "seconds": "{:,.1f}",
    "jobs": "{}",
    "scans": "{:.0f}",
    "shuffled_mb": "{:,}",
    "worker_mb": "{:,}",
    "driver_mb": "{:,}",
    "fewest_tasks": "{}",
    "skew": "{:.1f}",
    "execution_strategy": "{}",
    "recall": "{:.3f}",
    "ap": "{:.3f}",
    "oob_ap": "{:.3f}",
    "rounds": "{}",
    "cores": "{:.1f}",
    "cpu": "{}",
}


def format_name(name):
    return "{} ({})".format(*name.split(" | "))


def format_timeout_prefix(measurement):
    return "over " if measurement.get("stopped") else ""


def format_seconds(measurement):
    return f"{format_timeout_prefix(measurement)}{measurement['seconds']:,.1f}"


def list_measured_comparisons(results):
    return [comparison for comparison in COMPARISONS if {comparison.name, comparison.reference} <= results.keys()]


def format_comparisons(results):
    rows = [
        [
            format_name(comparison.name),
            format_seconds(results[comparison.name]),
            format_name(comparison.reference),
            format_seconds(results[comparison.reference]),
            comparison.format_ratio(results),
            comparison.format_target(results),
        ]
        for comparison in list_measured_comparisons(results)
    ]
    description = "A copy reads the table and writes it unchanged. The target is the project's goal for the ratio."
    header = ["Operation", "Seconds", "Compared with", "Seconds", "Ratio", "Target"]
    return format_section("Comparisons", description, header, rows)


def format_transactions(results):
    rows = []
    for operation, table, copy_operation in TRANSACTION_CASES:
        comparison = Comparison(f"{operation} | {table}", f"{copy_operation} | {table}", is_slowdown=True)
        with suppress(KeyError):
            measurement, copy_measurement = results[comparison.name], results[comparison.reference]
            times = [format_seconds(measurement), format_seconds(copy_measurement), comparison.format_factor(results)]
            rows.append([operation, table, *times, f"{measurement['ap']:.3f}" if "ap" in measurement else ""])
    description = (
        "Default parameters on a million raw transactions, and on features that were prepared from them. The copy is "
        "of the whole table, or for SMOTE of its output. Average precision is on the latest quarter of the rows."
    )
    header = ["Operation", "Table", "Seconds", "Seconds of the copy", "Ratio", "Average precision"]
    return format_section("Raw transactions", description, header, rows)


def format_sizing(results):
    rows = []
    for operation in (*GROWTH_SAMPLERS, *NIGHTLY_JOBS):
        measurements = {millions: results.get(f"{operation} | {millions}m x 12") for millions in (1, 10, 100)}
        if measurements[10]:
            costs = [m and f"{m['seconds'] * CORE_COUNT / millions:.1f}" for millions, m in measurements.items()]
            rows.append([operation, *(cost or "" for cost in costs), f"{measurements[10]['shuffled_mb'] / 10:,.0f}"])
    description = (
        "The cost of each million rows of 12 features with a 0.2% minority, for "
        "[sizing a cluster](performance.md#sizing-a-cluster). Core-seconds are the elapsed time multiplied by the "
        "number of cores."
    )
    header = ["Operation", "Core-seconds at 1m rows", "at 10m rows", "at 100m rows", "Shuffled MB at 10m rows"]
    return format_section("Cost per million rows", description, header, rows)


def format_calibration(results):
    tables = select_by_prefix(results, CALIBRATION_PREFIX)
    rows = [
        [f"`{step}`", *("refused" if ratios[step] is None else f"{ratios[step]:.2f}" for ratios in tables.values())]
        for step in next(iter(tables.values()), ())
    ]
    description = (
        "The mean score divided by the prior, on the untouched half of a table (at most 8,000 rows). The model has "
        "four bags, and is trained on the other half after it was resampled with default parameters and stored as CSV."
    )
    return format_section("Calibration", description, ["Step", *tables], rows)


def select_by_prefix(results, prefix):
    return {name.removeprefix(prefix): values for name, values in results.items() if name.startswith(prefix)}


def format_reasons(results):
    rows = [
        [
            table,
            str(values["rows"]),
            f"{values['first']:.1%}",
            f"{values['top_three']:.1%}",
            "met" if values["first"] >= 0.9 else "**missed**",
        ]
        for table, values in select_by_prefix(results, REASONS_PREFIX).items()
    ]
    description = (
        'Bagging with `estimator="lightgbm"` is fitted on three quarters of a table. For flagged rows of the rest, '
        "LightGBM computes TreeSHAP on the same trees. The table shows how often the column with the highest TreeSHAP "
        "value is the first reason, and how often it is among the first three."
    )
    return format_section(
        "Reasons", description, ["Table", "Flagged rows", "First", "Among three", "Target of 90%"], rows
    )


def format_serving(results):
    rows = [
        [table, *(f"{value:.2f}" for value in values.values()), "met" if max(values.values()) < 2 else "**missed**"]
        for table, values in select_by_prefix(results, SERVING_PREFIX).items()
    ]
    description = (
        "The median milliseconds in which a `LocalModel` of default bagging scores one row, over 300 rows, on the Xeon."
    )
    return format_section("Serving", description, ["Table", "Dict", "Pandas frame", "Target of 2 ms"], rows)


def format_measurements(results):
    rows = [
        [
            *name.split(" | "),
            *(
                "" if measurement.get(key) is None else template.format(measurement[key])
                for key, template in COLUMN_FORMATS.items()
            ),
        ]
        for name, measurement in sorted(results.items())
        if "seconds" in measurement and not measurement.get("stopped")
    ]
    description = (
        "Scans are the rows read divided by the rows in the table. Memory is the peak resident size of one Python "
        "worker and of the driver's Python process, which may include memory from the previous measurement. Fewest "
        "tasks and skew (the slowest task's time divided by the median) cover the stages with over a second and a "
        "tenth of all task time. Ap is average precision, and oob ap is its out-of-bag estimate. The jobs include "
        "their reports; through Connect and the command line they also include starting a process."
    )
    header = ["Operation", "Table", *(key.replace("_mb", " MB").replace("_", " ") for key in COLUMN_FORMATS)]
    return format_section("All measurements", description, header, rows)


def format_headlines(results):
    """Return the README's text. Each sentence is a function, which raises KeyError if a measurement is missing."""

    def format_time(name):
        return f"{format_seconds(results[name])} s"

    def format_scale():
        measurement = results["nightly rebalance | 100m x 12"]
        return (
            f"A hundred million rows of 12 features take {measurement['seconds'] / 60:.0f} minutes to rebalance, with "
            f"at most {measurement['worker_mb']:,} MB in a Python worker."
        )

    def format_quality(tasks, description):
        own, peer = (mean(list_values(results, tasks, model)) for model in (BAGGING, "CatBoost"))
        return (
            f"Over {len(tasks)} {description}, bagging's mean average precision is {own:.3f}, "
            f"against {peer:.3f} for CatBoost."
        )

    bullets = [
        [
            lambda: f"The job `rebalance --steps tomek,smote` takes {format_time(JOB_VS_COPY.name)} with its report.",
            lambda: f"That is {JOB_VS_COPY.format_ratio(results)} as a plain Spark copy of its output.",
        ],
        [
            lambda: f"Tomek links take {format_time(TOMEK_VS_COPY.name)} from Parquet to Parquet.",
            lambda: f"They take {TOMEK_VS_COPY.format_ratio(results)} as a copy.",
            lambda: f"Against an exact search by FAISS in memory, that is {TOMEK_VS_FAISS.format_ratio(results)}.",
        ],
        [
            lambda: f"SMOTE to 1:1 takes {format_time(SMOTE_VS_COPY.name)}.",
            lambda: f"That is {SMOTE_VS_COPY.format_ratio(results)} as a copy of its output.",
        ],
        [
            lambda: f"Bagging fits in {format_time(FIT_VS_XGBOOST.name)}.",
            lambda: (
                f"That is {FIT_VS_XGBOOST.format_ratio(results)} than `xgboost.spark`, at an average precision of "
                f"{results[FIT_VS_XGBOOST.name]['ap']:.3f} against {results[FIT_VS_XGBOOST.reference]['ap']:.3f}."
            ),
            lambda: f"Scoring takes {SCORE_VS_XGBOOST.format_ratio(results)} as with `xgboost.spark`.",
        ],
        [format_scale],
        [
            lambda: format_quality(LARGE_TASKS, "tables of over 100,000 rows"),
            lambda: format_quality(PUBLIC_TASKS, "public tables"),
        ],
    ]
    lines = []
    for sentence_functions in bullets:
        sentences = []
        for format_sentence in sentence_functions:
            with suppress(KeyError):
                sentences.append(format_sentence())
        lines.append(" ".join(sentences))
    introduction = (
        "On a million rows of 32 features with a 1% minority, on two cores "
        "([all figures and the method](docs/benchmarks.md)):"
    )
    items = [wrap_text(line, initial_indent="- ", subsequent_indent="  ") for line in lines if line]
    return "\n".join([introduction, "", *items])


def plot_speedups(results, path):
    """Plot the speedups that have a target. With none measured, `path` is left unchanged."""
    speedups = [c for c in list_measured_comparisons(results) if c.target and not c.is_slowdown]
    if not speedups:
        return
    speedups.sort(key=lambda comparison: comparison.compute_ratio(results))
    labels = []
    for comparison in speedups:
        operation, peer = (name.split(" | ")[0] for name in (comparison.name, comparison.reference))
        peer = peer.split(",")[0].removeprefix("fit ").removesuffix(f" {operation}")
        labels.append(f"{format_name(comparison.name)} against {peer}")
    figure = Figure((9, 0.8 + 0.28 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, [comparison.compute_ratio(results) - 1 for comparison in speedups], left=1)
    axes.bar_label(bars, [comparison.format_factor(results) for comparison in speedups], padding=3)
    axes.set(xscale="log", xlabel="times faster, on two cores", xmargin=0.12)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def update_readme(results, path):
    before, _, rest = path.read_text().partition(START_MARKER)
    _, end_marker, after = rest.partition(END_MARKER)
    if not end_marker:
        raise ValueError(f"{path} must contain {START_MARKER}, followed by {END_MARKER}.")
    path.write_text(f"{before}{START_MARKER}\n{format_headlines(results)}\n{END_MARKER}{after}")


def publish_results(results, root=ROOT):
    method = Path(__file__).with_name("method.md").read_text().strip()
    sections = [
        formatter(results)
        for formatter in (
            format_comparisons,
            format_transactions,
            format_sizing,
            format_quality_targets,
            format_large_tables,
            format_public_tables,
            format_multiclass_tables,
            format_calibration,
            format_reasons,
            format_serving,
            format_measurements,
        )
    ]
    (root / "docs/benchmarks.md").write_text("\n\n".join(filter(None, [method, *sections])) + "\n")
    plot_speedups(results, root / "docs/speed.png")
    update_readme(results, root / "README.md")


if __name__ == "__main__":
    publish_results(load_results())
