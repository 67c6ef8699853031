"""Runs the code blocks of docs/tutorial.md, and compares the output that the page shows with the real output.

A `text` block directly after a `python` block is its output. `make tutorial` rewrites the outputs and the plots.
"""

import io
import os
import re
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/tutorial.md"
CODE_AND_OUTPUT = re.compile(r"```python\n(?P<code>.*?)```\n(?:\n```text\n(?P<output>.*?)```\n)?", re.S)
DECIMAL = re.compile(r"\d+\.\d+")


def run_code(code, namespace):
    with redirect_stdout(io.StringIO()) as output:
        exec(code, namespace)
    return "\n".join(line.rstrip() for line in output.getvalue().rstrip().splitlines())


def assert_outputs_match(actual, shown):
    """Words and integers must be equal. Decimals depend on the versions of LightGBM and scikit-learn."""
    assert DECIMAL.sub("#", actual).split() == DECIMAL.sub("#", shown).split()
    actual_numbers, shown_numbers = (list(map(float, DECIMAL.findall(text))) for text in (actual, shown))
    assert actual_numbers == pytest.approx(shown_numbers, rel=0.2, abs=0.02), actual


@pytest.mark.slow
def test_the_tutorial_shows_its_real_output(spark, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)  # the tutorial imports examples.transactions
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace, is_rewriting = {}, "IMBAL_SPARK_REWRITE_TUTORIAL" in os.environ

    def run_block(block):
        # The JVM resolves a relative path against the directory in which it started.
        output = run_code(block["code"].replace('"out/', f'"{tmp_path}/out/'), namespace)
        if not is_rewriting:
            assert_outputs_match(output, block["output"] or "")
        return f"```python\n{block['code']}```\n" + (f"\n```text\n{output}\n```\n" if output else "")

    text = CODE_AND_OUTPUT.sub(run_block, PAGE.read_text())
    spark.catalog.clearCache()
    drawn_images = {f"images/{path.name}" for path in (tmp_path / "images").iterdir()}
    assert drawn_images == set(re.findall(r"!\[.*?\]\((.*?)\)", text))
    if is_rewriting:
        PAGE.write_text(text)
        shutil.copytree(tmp_path / "images", PAGE.parent / "images", dirs_exist_ok=True)
