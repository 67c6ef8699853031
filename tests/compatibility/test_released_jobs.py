"""Targets, run reports and configs of commit 94a9838 work with the current jobs."""

import json
import shutil
import tomllib
from types import SimpleNamespace

import pytest
from compatibility.assertions import CATEGORY_COLUMNS, assert_rows_match_recording, read_json
from compatibility.record import DATES, FIXTURE_DIRECTORY, compute_trained_prior, create_rebalance_config, read_target

from imbal_spark import run_job
from imbal_spark.app.jobs import load_job_config


def list_key_paths(value, prefix=()):
    """Return the path of every dict key in the JSON `value`, with list indices."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    paths = {(*prefix, key) for key in value} if isinstance(value, dict) else set()
    return paths.union(*(list_key_paths(item, (*prefix, key)) for key, item in items))


@pytest.fixture(scope="module", params=["parquet", "csv"])
def extended_target(request, spark, tmp_path_factory):
    """A copy of a released target, to which the current rebalance job has added the last date."""
    path = shutil.copytree(FIXTURE_DIRECTORY / "targets" / request.param, tmp_path_factory.mktemp("target") / "table")
    released_reports = set(path.glob("_reports/*.json"))
    run_job("rebalance", create_rebalance_config(request.param, FIXTURE_DIRECTORY / "input.parquet", path, DATES[-1]))
    (new_report,) = set(path.glob("_reports/*.json")) - released_reports
    return SimpleNamespace(
        format=request.param,
        path=path,
        report=json.loads(new_report.read_text()),
        released_report=json.loads(max(released_reports).read_text()),
    )


@pytest.mark.slow
def test_adding_a_slice_to_a_released_target_gives_the_released_rows(spark, extended_target):
    rows = read_target(spark, extended_target.format, extended_target.path)
    assert_rows_match_recording(rows, f"{extended_target.format}_target", CATEGORY_COLUMNS)


@pytest.mark.slow
def test_the_run_report_has_every_released_key(extended_target):
    expected_paths = list_key_paths(extended_target.released_report)
    assert ("steps", 1, "roles", "carried") in expected_paths
    assert expected_paths - list_key_paths(extended_target.report) == set()
    assert extended_target.report["report_version"] == 1


def test_training_on_a_released_table_gives_the_released_prior(spark):
    prior = compute_trained_prior(spark, FIXTURE_DIRECTORY / "targets" / "parquet", FIXTURE_DIRECTORY)
    assert prior == pytest.approx(read_json("manifest.json")["trained_prior"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("compare", "compare"),
        ("nightly", "rebalance"),
        ("rebalance", "rebalance"),
        ("recommended", "train"),
        ("score", "score"),
        ("train", "train"),
    ],
)
def test_a_released_config_is_accepted(name, job):
    settings = tomllib.loads((FIXTURE_DIRECTORY / "conf" / f"{name}.toml").read_text())
    if name == "nightly":  # its command line gives --run-date
        settings["slice"]["run_date"] = DATES[0]
    config = load_job_config(job, settings)
    assert (config.input.path, config.input.table) == (settings["input"].get("path"), settings["input"].get("table"))
    assert (config.steps, config.model) == (settings.get("steps", []), settings.get("model", {}))
