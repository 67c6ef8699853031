"""Every sampler, by the step name that configs and the command line use."""

from imbal_spark.errors import create_unknown_name_error
from imbal_spark.sampling.base import Sampler
from imbal_spark.sampling.combine import SMOTEENN, SMOTETomek
from imbal_spark.sampling.over_sampling.random_over_sampler import RandomOverSampler
from imbal_spark.sampling.over_sampling.smote import ADASYN, SMOTE, SMOTEN, SMOTENC, BorderlineSMOTE
from imbal_spark.sampling.under_sampling.edited_nearest_neighbors import (
    AllKNN,
    EditedNearestNeighbours,
    NeighbourhoodCleaningRule,
    RepeatedEditedNearestNeighbours,
)
from imbal_spark.sampling.under_sampling.near_miss import NearMiss
from imbal_spark.sampling.under_sampling.random_under_sampler import RandomUnderSampler
from imbal_spark.sampling.under_sampling.tomek_links import TomekLinks

STEPS: dict[str, type[Sampler]] = {
    "tomek": TomekLinks,
    "smote": SMOTE,
    "random_under": RandomUnderSampler,
    "random_over": RandomOverSampler,
    "borderline_smote": BorderlineSMOTE,
    "adasyn": ADASYN,
    "smotenc": SMOTENC,
    "smoten": SMOTEN,
    "enn": EditedNearestNeighbours,
    "repeated_enn": RepeatedEditedNearestNeighbours,
    "allknn": AllKNN,
    "ncr": NeighbourhoodCleaningRule,
    "nearmiss": NearMiss,
    "smote_tomek": SMOTETomek,
    "smote_enn": SMOTEENN,
}


def get_sampler_class(name: str) -> type[Sampler]:
    """Return the class whose step name or class name is `name`."""
    for step_name, sampler_class in STEPS.items():
        if str(name).lower().replace("-", "_") in (step_name, sampler_class.__name__.lower()):
            return sampler_class
    raise create_unknown_name_error("step", name, STEPS)


def get_step_name(sampler: Sampler) -> str:
    """Return the step name of `sampler`, or its class name if it has none."""
    return next((name for name, cls in STEPS.items() if type(sampler) is cls), type(sampler).__name__)
