"""A whole calibrated model as the predictor of another, which a `CalibratedClassifier` fitted around it."""

from dataclasses import dataclass, replace

from imbal_spark.arrays import Array
from imbal_spark.inference.calibrator import Calibrator
from imbal_spark.inference.scorer import Predictor, Scorer


@dataclass(frozen=True)
class CalibratedPredictor:
    predictor: Predictor
    calibrator: Calibrator | None
    class_indices: list[int]  # the index of each class in the output of `predictor`

    def predict_proba(self, x: Array) -> Array:
        return self.convert_scores(self.predictor.predict_proba(x))

    def convert_scores(self, scores: Array) -> Array:
        return (self.calibrator.calibrate_scores(scores) if self.calibrator else scores)[:, self.class_indices]

    def compute_importances(self) -> Array:
        return self.predictor.compute_importances()


def wrap_scorer(scorer: Scorer, calibrator: Calibrator | None, class_indices: list[int]) -> Scorer:
    return replace(scorer, predictor=CalibratedPredictor(scorer.predictor, calibrator, class_indices))
