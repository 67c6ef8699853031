"""The public names. Import them from `imbal_spark`."""

from imbal_spark.app.jobs import run_job
from imbal_spark.app.run_report import RunReport
from imbal_spark.classifiers.bagging.classifier import BalancedBaggingClassifier, BalancedBaggingModel
from imbal_spark.classifiers.boosted import BoostedClassifier, BoostedModel
from imbal_spark.classifiers.calibrated import CalibratedClassifier, CalibratedModel
from imbal_spark.classifiers.logistic import FocalLogisticRegression, FocalLogisticRegressionModel
from imbal_spark.classifiers.resampled import ResampledClassifier
from imbal_spark.classifiers.role_inspection import infer_column_roles
from imbal_spark.ml.class_weighter import ClassWeighter, ClassWeighterModel
from imbal_spark.ml.evaluators import FocalLossEvaluator, ImbalanceEvaluator, evaluate
from imbal_spark.ml.focal_udfs import focal_gradient, focal_hessian, focal_loss, focal_weight
from imbal_spark.model_selection.compare import compare
from imbal_spark.model_selection.comparison import Comparison
from imbal_spark.model_selection.splits import split_by_time, stratified_folds, stratified_split
from imbal_spark.neighbors.nearest import nearest_neighbors
from imbal_spark.sampling.chain import SamplerChain
from imbal_spark.sampling.combine import SMOTEENN, SMOTETomek
from imbal_spark.sampling.over_sampling.random_over_sampler import RandomOverSampler
from imbal_spark.sampling.over_sampling.smote import ADASYN, SMOTE, SMOTEN, SMOTENC, BorderlineSMOTE
from imbal_spark.sampling.report import SamplerReport
from imbal_spark.sampling.under_sampling.edited_nearest_neighbors import (
    AllKNN,
    EditedNearestNeighbours,
    NeighbourhoodCleaningRule,
    RepeatedEditedNearestNeighbours,
)
from imbal_spark.sampling.under_sampling.near_miss import NearMiss
from imbal_spark.sampling.under_sampling.random_under_sampler import RandomUnderSampler
from imbal_spark.sampling.under_sampling.tomek_links import TomekLinks
from imbal_spark.serving import (
    ColumnRole,
    ColumnRoleTable,
    DriftLimits,
    DriftReport,
    ImbalSparkError,
    LocalModel,
    Metrics,
    MissingInputError,
    TargetBusyError,
    load_model,
    trusted,
)

__all__ = [
    "ADASYN",
    "SMOTE",
    "SMOTEENN",
    "SMOTEN",
    "SMOTENC",
    "AllKNN",
    "BalancedBaggingClassifier",
    "BalancedBaggingModel",
    "BoostedClassifier",
    "BoostedModel",
    "BorderlineSMOTE",
    "CalibratedClassifier",
    "CalibratedModel",
    "ClassWeighter",
    "ClassWeighterModel",
    "ColumnRole",
    "ColumnRoleTable",
    "Comparison",
    "DriftLimits",
    "DriftReport",
    "EditedNearestNeighbours",
    "FocalLogisticRegression",
    "FocalLogisticRegressionModel",
    "FocalLossEvaluator",
    "ImbalSparkError",
    "ImbalanceEvaluator",
    "LocalModel",
    "Metrics",
    "MissingInputError",
    "NearMiss",
    "NeighbourhoodCleaningRule",
    "RandomOverSampler",
    "RandomUnderSampler",
    "RepeatedEditedNearestNeighbours",
    "ResampledClassifier",
    "RunReport",
    "SMOTETomek",
    "SamplerChain",
    "SamplerReport",
    "TargetBusyError",
    "TomekLinks",
    "compare",
    "evaluate",
    "focal_gradient",
    "focal_hessian",
    "focal_loss",
    "focal_weight",
    "infer_column_roles",
    "load_model",
    "nearest_neighbors",
    "run_job",
    "split_by_time",
    "stratified_folds",
    "stratified_split",
    "trusted",
]
