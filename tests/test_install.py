"""The README's examples, run by an installed package from a directory outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
FLIGHTS = "examples/nyc_flights_july.parquet"
PIP_INSTALL = ["python", "-m", "pip", "install", "--quiet", "--no-compile"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A virtual environment that both sources share, so that the dependencies are installed once."""
    directory = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", directory], check=True)
    return directory


def run_command(environment, working_directory, *command):
    """Run `command` as in a shell that has activated `environment`, and return its standard output."""
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYSPARK_", "SPARK_", "PYTHONPATH"))
    }
    variables |= {
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=512m",
    }
    result = subprocess.run(command, cwd=working_directory, env=variables, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def build_wheel(environment, directory):
    """Build from a copy, because setuptools would pack stale modules from the checkout's build directory."""
    shutil.copytree(ROOT / "imbal_spark", directory / "imbal_spark", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    run_command(environment, directory, "python", "-m", "pip", "wheel", "--quiet", "--no-deps", ".")
    (wheel,) = directory.glob("*.whl")
    return wheel


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_runs_on_a_new_installation(environment, tmp_path_factory, tmp_path, source):
    def run_in_environment(*command):
        return run_command(environment, tmp_path, *command)

    if source == "wheel":
        url = build_wheel(environment, tmp_path_factory.mktemp("build")).as_uri()
    else:
        url = f"git+{ROOT.as_uri()}"
    run_in_environment("python", "-m", "pip", "uninstall", "--yes", "imbal-spark")
    run_in_environment(*PIP_INSTALL, f"imbal-spark[spark,plots] @ {url}")
    run_in_environment("python", "-m", "pip", "check")
    module_file = run_in_environment("python", "-c", "import imbal_spark; print(imbal_spark.__file__)").strip()
    assert Path(module_file).is_relative_to(environment)

    (tmp_path / FLIGHTS).parent.mkdir()
    shutil.copy(ROOT / FLIGHTS, tmp_path / FLIGHTS)
    example = "\n".join(re.findall(r"```python\n(.*?)```", README, re.S))
    (tmp_path / "example.py").write_text(f"{example}\nprint(smote.report_.added, model.metrics_.roc_auc)")
    added_row_count, roc_auc = run_in_environment("python", "example.py").splitlines()[-1].split()
    assert int(added_row_count) > 0
    assert float(roc_auc) > 0.7

    command = shlex.split(re.search(r"(?m)^imbal-spark rebalance .*", README.replace("\\\n", ""))[0])
    run_in_environment(*command)
    output = pd.read_parquet(tmp_path / command[command.index("--output") + 1])
    input_counts, output_counts = pd.read_parquet(ROOT / FLIGHTS).label.value_counts(), output.label.value_counts()
    assert input_counts[1] < output_counts[1] == output_counts[0] <= input_counts[0]
    assert output.is_synthetic.sum() == output_counts[1] - input_counts[1]
