"""The sections of docs/benchmarks.md on the accuracy of the classifiers."""

from contextlib import suppress
from statistics import mean

from markdown_tables import format_section
from quality_tasks import LARGE_TASKS, MULTICLASS_TASKS, PUBLIC_TASKS
from results import MULTICLASS_PREFIX, QUALITY_PREFIX

BAGGING, FOREST = "BalancedBaggingClassifier", "BalancedRandomForestClassifier"
BALANCED_RULE = 'decision_rule="balanced"'
LARGE_TABLE_PEERS = ("CatBoost", "LightGBM, stopped early")
PEERS = (*LARGE_TABLE_PEERS, "XGBoost", "LightGBM", FOREST, "SelfPacedEnsembleClassifier")


def list_values(results, tasks, model, metric="ap", prefix=QUALITY_PREFIX):
    """Raise KeyError if a task has not been measured."""
    return [results[prefix + task][model][metric] for task in tasks]


def format_quality_targets(results):
    def compute_lead(tasks, peers):
        best_mean = max(mean(list_values(results, tasks, peer)) for peer in peers)
        return mean(list_values(results, tasks, BAGGING)) - best_mean

    def compute_multiclass_lead(model, metric):
        own, peer = (list_values(results, MULTICLASS_TASKS, m, metric, MULTICLASS_PREFIX) for m in (model, FOREST))
        return min(own_value - peer_value for own_value, peer_value in zip(own, peer))

    def compute_brier_lead():
        own, peer = (mean(list_values(results, PUBLIC_TASKS, model, "brier")) for model in (BAGGING, "CatBoost"))
        return peer - own

    def compute_size_gain():
        return results[f"{BAGGING} | 10m"]["ap"] - results[f"{BAGGING} | 1m"]["ap"]

    targets = [
        ("Large tables: mean AP over the better peer", 0.02, lambda: compute_lead(LARGE_TASKS, LARGE_TABLE_PEERS)),
        (
            "Large tables: AP over the better peer, on the worst table",
            -0.01,
            lambda: min(compute_lead([task], LARGE_TABLE_PEERS) for task in LARGE_TASKS),
        ),
        ("Public tables: mean AP over the best peer", 0.02, lambda: compute_lead(PUBLIC_TASKS, PEERS)),
        ("Public tables: mean Brier score under CatBoost's", 0, compute_brier_lead),
        ("AP from 10m rows over that from 1m", 0, compute_size_gain),
        (
            "Macro F1 over the balanced forest, on the worst table",
            0,
            lambda: compute_multiclass_lead(BAGGING, "macro_f1"),
        ),
        (
            f"Balanced accuracy with `{BALANCED_RULE}` over the balanced forest, on the worst table",
            0,
            lambda: compute_multiclass_lead(BALANCED_RULE, "balanced_accuracy"),
        ),
    ]
    rows = []
    for description, target, compute_difference in targets:
        with suppress(KeyError):
            difference = compute_difference()
            rows.append(
                [description, f"{difference:+.4f}", f"{target}, {'met' if difference >= target else '**missed**'}"]
            )
    description = "The lead of the default `BalancedBaggingClassifier`, from the tables below. AP is average precision."
    return format_section("Quality targets", description, ["Comparison", "Difference", "Target"], rows)


def _format_ranking_rows(results, tasks, models):
    columns = {model: list_values(results, tasks, model) for model in models}
    rows = [[task, *(f"{columns[model][index]:.3f}" for model in models)] for index, task in enumerate(tasks)]
    brier_scores = dict.fromkeys(models, "")
    for model in models:
        with suppress(KeyError):
            brier_scores[model] = f"{mean(list_values(results, tasks, model, 'brier')):.4f}"
    return [
        *rows,
        ["**Mean AP**", *(f"{mean(values):.3f}" for values in columns.values())],
        ["**Mean Brier**", *brier_scores.values()],
    ]


def format_large_tables(results):
    models = [BAGGING, *LARGE_TABLE_PEERS]
    description = (
        "Average precision on a held-out quarter of each table of over 100,000 rows. The last three are simulated. "
        "CatBoost has its defaults. LightGBM has 63 leaves, a rate of 0.05, half the columns and an L2 penalty of 10; "
        "it stops early on a tenth of the training rows, and is then refitted on all."
    )
    with suppress(KeyError):
        rows = _format_ranking_rows(results, LARGE_TASKS, models)
        return format_section("Quality on large tables", description, ["Table", *models], rows)
    return ""


def format_public_tables(results):
    description = (
        "Average precision over four stratified folds (one above 30,000 rows), with default parameters. The boosted "
        "and linear columns are `BoostedClassifier` and `FocalLogisticRegression` without class weights. The last "
        "column is bagging's precision on the test rows with `min_precision=0.7`, and its number of alerts."
    )
    with suppress(KeyError):
        models = [*(model for model in results[QUALITY_PREFIX + PUBLIC_TASKS[0]] if model not in PEERS), *PEERS]
        alerts = zip(*(list_values(results, PUBLIC_TASKS, BAGGING, name) for name in ("precision", "alerts")))
        precisions = [f"{precision:.2f} of {count:,}" if count else "no alerts" for precision, count in alerts]
        rows = zip(_format_ranking_rows(results, PUBLIC_TASKS, models), [*precisions, "", ""])
        header = ["Table", *models, "Precision"]
        return format_section("Quality on public tables", description, header, [[*row, last] for row, last in rows])
    return ""


def format_multiclass_tables(results):
    rows = [
        [task, model, f"{metrics['macro_f1']:.3f}", f"{metrics['balanced_accuracy']:.3f}"]
        for task in MULTICLASS_TASKS
        for model, metrics in results.get(MULTICLASS_PREFIX + task, {}).items()
    ]
    description = "Predictions of all classes of a table, on the same folds. The covertype table has two classes."
    return format_section("Rare classes", description, ["Table", "Model", "Macro F1", "Balanced accuracy"], rows)
