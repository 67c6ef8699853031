"""The README's examples run on a sample of the example table."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from imbal_spark.app import cli

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_readme_examples_run(spark, tmp_path, monkeypatch):
    flights = tmp_path / "flights.parquet"
    pd.read_parquet(ROOT / "examples/nyc_flights_july.parquet")[::8].to_parquet(flights)
    text = (ROOT / "README.md").read_text().replace("examples/nyc_flights_july.parquet", str(flights))
    namespace = {"spark": spark}
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, namespace)
    assert namespace["smote"].report_.added > 0
    commands = re.findall(r"^imbal-spark (.*)", text.replace("\\\n", "").replace(" out/", f" {tmp_path}/"), re.M)
    assert [cli.run_command(shlex.split(command)) for command in commands] == [0]
