import subprocess
import sys

SCRIPT = """
import sys
from importlib import import_module
from pkgutil import walk_packages

sys.modules["pyspark"] = None  # any import of PySpark now raises ImportError
PACKAGES = "reporting", "metrics", "losses", "inference"
for name in PACKAGES:
    package = import_module(f"imbal_spark.{name}")
    for module in walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)
imported = {name.split(".")[1] for name in sys.modules if name.startswith("imbal_spark.")}
assert imported <= {*PACKAGES, "arrays", "errors", "masking"}, imported

import numpy as np
import pandas as pd

from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.predictors.linear import LinearPredictor
from imbal_spark.inference.scorer import Scorer
from imbal_spark.inference.serialization import decode_state, encode_state

transformer = DesignMatrixTransformer(np.array([10.0]), np.array([2.0]), np.empty(0, int), [2])
predictor = LinearPredictor(transformer, np.array([[1.0], [0.0], [3.0], [-1.0]]))
scorer = Scorer(Encoder(["amount"], {}, {"channel": ["store", "web"]}), predictor)
scorer = decode_state(encode_state(scorer, None), None)
scores = scorer.compute_raw_scores([pd.Series([12.0, 8.0]), pd.Series(["store", "web"])])
np.testing.assert_allclose(scores[:, 1], 1 / (1 + np.exp([0, -1])))
"""


def test_scoring_needs_neither_pyspark_nor_a_higher_layer():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
