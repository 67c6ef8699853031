"""Selects, configures and fits the base learners of a bag."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.classifiers.bagging.bag_plan import BagSamplingPlan
from imbal_spark.classifiers.base_learners.early_stopping import ValidationRows
from imbal_spark.classifiers.base_learners.fit_errors import convert_learner_errors
from imbal_spark.classifiers.base_learners.lightgbm_params import (
    WIDE_FEATURE_COUNT,
    get_boosting_params,
    get_early_stopping_params,
    resolve_aliases,
)
from imbal_spark.classifiers.base_learners.lightgbm_trees import fit_boosted_trees
from imbal_spark.classifiers.base_learners.neural_network import fit_neural_network
from imbal_spark.classifiers.base_learners.sklearn_learners import fit_extra_trees, fit_sklearn_estimator
from imbal_spark.classifiers.base_learners.target_encoding import fit_target_encoder
from imbal_spark.classifiers.training_data import TrainingBatch
from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.inference.encoder import MAX_LEVELS
from imbal_spark.inference.predictors.linear import LinearPredictor
from imbal_spark.inference.predictors.target_encoding import TargetEncodedPredictor
from imbal_spark.inference.scorer import Predictor
from imbal_spark.losses.linear_objective import LinearObjective

ESTIMATOR_NAMES = ("auto", "lightgbm", "neural_network", "extra_trees", "linear")
MAX_BOOSTED_CLASSES = 100  # boosting grows one tree per class in each iteration

_MIN_NETWORK_ROWS = 5000  # in a smaller bag, a network adds nothing to the other learners
_MIN_EARLY_STOPPING_ROWS = 1500  # outside the largest class; with fewer, a fixed number of iterations is better
_PARAMS_WITHOUT_EARLY_STOPPING = {
    *("num_iterations", "is_unbalance", "scale_pos_weight", "pos_bagging_fraction", "neg_bagging_fraction")
}
_MAX_HARD_EXAMPLE_RATE = 0.5
_MAX_VALIDATION_CELLS = 50_000  # rows times classes
_BYTES_PER_LEAF = 32
_MAX_ONE_HOT_COLUMNS = 128
_STANDARDIZATION_CELLS = 1_000_000  # the size of the sample from which means and standard deviations are computed


@dataclass(frozen=True)
class BaseLearnerConfig:
    estimator: Any  # one of ESTIMATOR_NAMES, or a scikit-learn classifier
    estimator_params: dict[str, Any]  # with "auto", those of LightGBM
    gamma: Array | None  # of focal loss, by class; None selects log loss
    plan: BagSamplingPlan
    level_counts: list[int]  # by categorical feature
    constraints: Array | None = None  # the monotone constraint of each column of the feature matrix
    iteration_count: int | None = None  # of LightGBM, instead of early stopping

    @property
    def class_count(self) -> int:
        return len(self.plan.rows_per_bag)

    @property
    def learner_types(self) -> list[Any]:
        """`estimator` as a list, with "auto" resolved by the size of a bag. A network precedes LightGBM, its rival."""
        if not isinstance(self.estimator, str) or self.estimator != "auto":
            return [self.estimator]
        if self.constraints is not None:
            return ["lightgbm"]
        if self.class_count > MAX_BOOSTED_CLASSES and not self.estimator_params:
            return ["neural_network"]
        network = ["neural_network"] if self.plan.rows_per_bag.sum() >= _MIN_NETWORK_ROWS else []
        return [*network, "lightgbm", *([] if self.plan.is_large else ["extra_trees", "linear"])]

    @property
    def supports_hard_examples(self) -> bool:
        """Whether a bag omits so much of a class that a pilot model is worth a pass. The pilot needs LightGBM."""
        return "lightgbm" in self.learner_types and bool(self.plan.sampling_rates.min() < _MAX_HARD_EXAMPLE_RATE)

    @property
    def has_early_stopping(self) -> bool:
        """Whether there are enough rare rows to stop on, and the trees minimize the log loss that is measured."""
        counts = self.plan.rows_per_bag
        if "lightgbm" not in self.learner_types or self.gamma is not None or not self.plan.oob_bags_per_row:
            return False
        params = resolve_aliases(self.estimator_params)
        is_fixed = params.keys() & _PARAMS_WITHOUT_EARLY_STOPPING or params.get("boosting") == "dart"
        return bool(counts.sum() - counts.max() >= _MIN_EARLY_STOPPING_ROWS and not is_fixed)

    def estimate_boosting_bytes(self) -> int:
        """Return the size of one bag's boosted trees if none stops early, which grows with the number of classes."""
        row_count = int(self.plan.rows_per_bag.sum())
        params = {"num_leaves": 31} | self._build_lightgbm_params(row_count, 1)
        with convert_learner_errors():
            leaf_count = min(int(params["num_leaves"]), row_count // max(1, int(params["min_data_in_leaf"])))
            return int(params["num_iterations"]) * self._trees_per_iteration * leaf_count * _BYTES_PER_LEAF

    def copy_iteration_count(self, bags: list[list[Predictor]]) -> "BaseLearnerConfig":
        """Return a config that boosts for as many iterations as the base learners of `bags` did on average."""
        if not self.has_early_stopping:
            return self
        learners = [bag[self.learner_types.index("lightgbm")] for bag in bags]
        tree_counts = [len(getattr(learner, "predictor", learner).leaf_values) for learner in learners]  # type: ignore[union-attr]
        return replace(self, iteration_count=round(np.mean(tree_counts) / self._trees_per_iteration))

    def fit_base_learners(
        self, rows: TrainingBatch, seed: int, relative_rates: Array | None = None, oob_rows: TrainingBatch | None = None
    ) -> list[Predictor]:
        """Fit each of `learner_types` to the `rows` of one bag. Boosting may stop early on the weighted `oob_rows`.

        `relative_rates`, as [row, class], are the factors by which the rows were sampled more often than their class.
        """
        target_encoder, validation = None, None
        unbiased_rows = rows if relative_rates is None else rows.divide_weights(relative_rates)
        if max(self.level_counts, default=0) > MAX_LEVELS:
            target_encoder, x = fit_target_encoder(
                rows.x, rows.y, unbiased_rows.weights, self.level_counts, rows.entity_keys
            )
            rows, unbiased_rows = replace(rows, x=x), replace(unbiased_rows, x=x)
        if oob_rows is not None and self.has_early_stopping and not self.iteration_count and len(oob_rows.y):
            oob_rows = oob_rows[np.arange(min(len(oob_rows.y), _MAX_VALIDATION_CELLS // self.class_count))]
            x = target_encoder.transform_matrix(oob_rows.x) if target_encoder else oob_rows.x
            validation = ValidationRows(x, oob_rows.y, oob_rows.weights)

        learners = []
        for learner_type in self.learner_types:
            # An offset corrects log loss exactly, and has a lower variance than a weight (Wang et al., 2021).
            takes_offsets = isinstance(learner_type, str) and learner_type in ("lightgbm", "neural_network")
            if relative_rates is not None and takes_offsets and self.gamma is None:
                learner = self._fit_learner(learner_type, rows, seed, np.log(relative_rates), validation)
            else:
                learner = self._fit_learner(learner_type, unbiased_rows, seed, None, validation)
            if validation and learner_type == "neural_network":
                validation = replace(validation, rival_probabilities=learner.predict_proba(validation.x))
            learners.append(TargetEncodedPredictor(target_encoder, learner) if target_encoder else learner)
        return learners

    @property
    def _trees_per_iteration(self) -> int:
        return 1 if self.class_count == 2 else self.class_count

    def _build_lightgbm_params(self, row_count: int, feature_count: int) -> dict[str, Any]:
        params = get_boosting_params(row_count, feature_count, self.class_count)
        params |= get_early_stopping_params(self.plan.rows_per_bag) if self.has_early_stopping else {}
        params |= {"num_iterations": self.iteration_count} if self.iteration_count else {}
        return params | resolve_aliases(self.estimator_params)

    def _fit_learner(
        self,
        learner_type: Any,
        rows: TrainingBatch,
        seed: int,
        offsets: Array | None,
        validation: ValidationRows | None,
    ) -> Predictor:
        x, y, weights, class_count = rows.x, rows.y, rows.weights, self.class_count
        if learner_type == "lightgbm":
            params = {"seed": seed} | self._build_lightgbm_params(*x.shape)
            if self.constraints is not None:  # target encodings precede the features
                params["monotone_constraints"] = np.pad(
                    self.constraints, (x.shape[1] - len(self.constraints), 0)
                ).tolist()
            categorical_count = len(self.level_counts)
            return fit_boosted_trees(
                x, y, weights, class_count, categorical_count, self.gamma, params, offsets, validation
            )
        step = x.size // _STANDARDIZATION_CELLS + 1
        transformer = DesignMatrixTransformer.from_matrix(
            x[::step], weights[::step], self.level_counts, _MAX_ONE_HOT_COLUMNS
        )
        user_params, width = {} if self.estimator == "auto" else self.estimator_params, len(transformer.source_indices)
        if learner_type == "neural_network":
            return fit_neural_network(transformer, x, y, weights, class_count, self.gamma, seed, offsets)
        if learner_type == "extra_trees":
            params = {
                "n_estimators": 20,
                "min_samples_leaf": 2,
                "max_features": min(0.5, (1.5 if x.shape[1] > WIDE_FEATURE_COUNT else 4) / np.sqrt(width)),
                "max_leaf_nodes": max(64, 12_000 // (class_count + 4)) if len(y) > 4000 else None,
                "random_state": seed,
            }
            return fit_extra_trees(transformer, x, y, weights, class_count, params | user_params)
        if learner_type == "linear":
            l2_penalty = np.append(np.full(width, 1 / user_params.get("C", 0.3)), 0)
            gamma, z = np.zeros(class_count) if self.gamma is None else self.gamma, transformer.transform_matrix(x)
            objective = LinearObjective(np.ones(class_count), gamma, l2_penalty)
            coefficients = objective.fit_coefficients(np.arcsinh(z, out=z), y, weights, tol=1e-3, max_iter=60)
            return LinearPredictor(transformer, coefficients, applies_arcsinh=True)
        return fit_sklearn_estimator(transformer, x, y, weights, class_count, learner_type, user_params, seed)
