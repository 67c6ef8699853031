"""The requirements in pyproject.toml are tested as declared, and sufficient."""

import os
import subprocess
import sys
import tomllib
from importlib import import_module, metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from pyspark.sql.pandas import utils as pyspark_checks

pytestmark = [pytest.mark.contract, pytest.mark.smoke]
ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
EXTRAS = PROJECT["optional-dependencies"]
USER_REQUIREMENTS = [
    *PYPROJECT["build-system"]["requires"],
    *PROJECT["dependencies"],
    *EXTRAS["spark"],
    *EXTRAS["plots"],
]
THREAD_COUNT_SCRIPT = """
import numpy, scipy.linalg, threadpoolctl
from imbal_spark.runtime.tasks import limit_native_threads
threadpoolctl.threadpool_limits(2)
with limit_native_threads():
    print({pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"})
"""


def get_minimums(requirements):
    """Return the highest lower bound of each package."""
    minimums = {}
    for requirement in map(Requirement, requirements):
        bounds = [Version(bound.version) for bound in requirement.specifier if bound.operator == ">="]
        minimums[requirement.name] = max([minimums.get(requirement.name, Version("0")), *bounds])
    return minimums


def test_every_requirement_has_a_minimum_that_pin_minimums_pins():
    output = subprocess.check_output([sys.executable, ROOT / ".ci/pin_minimums.py"], text=True)
    pins = {name: Version(version) for name, version in (line.split("==") for line in output.splitlines())}
    assert pins.items() >= get_minimums(USER_REQUIREMENTS).items()


@pytest.mark.skipif("IMBAL_SPARK_FLOOR" not in os.environ, reason="runs in `make test-floor`")
def test_the_minimum_version_environment_has_exactly_the_declared_minimums():
    minimums = get_minimums(USER_REQUIREMENTS)
    assert {name: Version(metadata.version(name)) for name in minimums} == minimums
    assert PROJECT["requires-python"] == f">={sys.version_info.major}.{sys.version_info.minor}"


@pytest.mark.parametrize("package", ["pandas", "pyarrow"])
def test_pyspark_accepts_the_oldest_version_that_the_spark_extra_allows(monkeypatch, package):
    (pyspark,) = (requirement for requirement in map(Requirement, EXTRAS["spark"]) if requirement.name == "pyspark")
    inherited = [
        text
        for text in metadata.requires("pyspark")
        if (marker := Requirement(text).marker) and any(marker.evaluate({"extra": extra}) for extra in pyspark.extras)
    ]
    oldest_allowed = get_minimums([*PROJECT["dependencies"], *EXTRAS["spark"], *inherited])[package]
    check_version = getattr(pyspark_checks, f"require_minimum_{package}_version")
    monkeypatch.setattr(import_module(package), "__version__", str(oldest_allowed))
    check_version()
    monkeypatch.setattr(import_module(package), "__version__", "0.1")
    with pytest.raises(ImportError):
        check_version()


@pytest.mark.skipif(sys.platform == "darwin", reason="threadpoolctl cannot limit Apple's Accelerate")
def test_blas_threads_are_limited_without_a_traceback():
    """In a new process, because threadpoolctl reports a library that it cannot read only on standard error."""
    result = subprocess.run([sys.executable, "-c", THREAD_COUNT_SCRIPT], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.strip() == "{1}"
    assert "Traceback" not in result.stderr
