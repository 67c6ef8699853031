"""The jobs show the column roles, hold out by the configured columns, and refuse a feature that has disappeared."""

import pytest
from helpers import expect_error, make_blobs

from imbal_spark import run_job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(spark, tmp_path_factory):
    """The directory and the train report. On the second day, `x0` has another name."""
    directory, frame = tmp_path_factory.mktemp("raw_tables"), make_blobs((500, 100))
    frame = frame.assign(shop=frame.id % 30, week=frame.id // 30)
    for day, rows in (("2025-01-01", frame), ("2025-01-02", frame.rename(columns={"x0": "x0_usd"}))):
        (partition := directory / "source" / f"day={day}").mkdir(parents=True)
        rows.to_parquet(partition / "part.parquet")
    config = create_config(directory, "2025-01-01") | {
        "columns": {"groups": ["shop"], "time": "week", "roles": {"x2": "passthrough"}},
        "model": {"path": str(directory / "model"), "kind": "linear"},
    }
    return directory, run_job("train", config, spark)


def create_config(directory, run_date):
    return {
        "input": {"path": str(directory / "source")},
        "slice": {"date_col": "day", "run_date": run_date},
        "report": {"html": False},
    }


def test_train_reports_the_roles_and_holds_out_the_latest_rows(trained):
    details = trained[1].details
    roles = {name: details["column_roles"][name]["role"] for name in ("x0", "x2", "shop", "week")}
    assert roles == {"x0": "numeric", "x2": "passthrough", "shop": "entity", "week": "passthrough"}
    assert details["held_out_metrics"]["per_class"][1]["support"] == pytest.approx(25, abs=4)
    assert "Column roles" in "".join(trained[1].text)


def test_score_refuses_a_renamed_feature(spark, trained, tmp_path):
    config = create_config(trained[0], "2025-01-02") | {"output": {"path": str(tmp_path / "scores")}}
    model = {"path": str(trained[0] / "model")}
    with expect_error('"x0"', "renamed", "allow_null_features"):
        run_job("score", config | {"model": model}, spark)
    report = run_job("score", config | {"model": model | {"allow_null_features": True}}, spark)
    assert (report.details["rows_written"], report.details["column_roles"]["x0"]["role"]) == (600, "numeric")


def test_rebalance_reports_the_roles_and_the_fidelity(spark, trained, tmp_path):
    config = create_config(trained[0], "2025-01-01") | {"output": {"path": str(tmp_path / "out")}, "steps": ["smote"]}
    details = run_job("rebalance", config, spark).details
    assert details["column_roles"]["id"]["role"] == "key"
    assert {row["column"]: row["valid_fraction"] for row in details["fidelity"]}.items() >= {("x0", 1), ("shop", 1)}
