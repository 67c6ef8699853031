"""SMOTE followed by a cleaning sampler on all classes (Batista et al., 2004)."""

from dataclasses import dataclass

from imbal_spark.errors import ImbalSparkError
from imbal_spark.sampling.base import Sampler, define_param
from imbal_spark.sampling.chain import BaseChain
from imbal_spark.sampling.over_sampling.smote import SMOTE
from imbal_spark.sampling.under_sampling.edited_nearest_neighbors import EditedNearestNeighbours
from imbal_spark.sampling.under_sampling.tomek_links import TomekLinks

_STEP_DOC = "The {} step. None is `{}`. It takes from this sampler each parameter that it does not set."


@dataclass(kw_only=True, eq=False)
class SMOTEChain(BaseChain):
    """A chain of SMOTE and one cleaning sampler."""

    smote: SMOTE | None = define_param(None, _STEP_DOC.format("oversampling", "SMOTE()"))

    def _resolve_step(self, name: str, default: Sampler) -> Sampler:
        if not isinstance(step := getattr(self, name), type(default) | None):
            raise ImbalSparkError(f"{name} must be an imbal_spark.{type(default).__name__} or None, not {step!r}.")
        return step or default


@dataclass(kw_only=True, eq=False)
class SMOTETomek(SMOTEChain):
    """Runs `SMOTE`, and then removes both endpoints of every Tomek link.

    >>> df = spark.range(100).selectExpr("sqrt(id) as x", "int(id < 10) as label")
    >>> sampler = SMOTETomek()
    >>> _ = sampler.fit_resample(df)
    >>> sampler.report_.after
    {0: 90, 1: 90}
    """

    tomek: TomekLinks | None = define_param(None, _STEP_DOC.format("cleaning", 'TomekLinks(sampling_strategy="all")'))

    def _get_given_steps(self) -> list[Sampler]:
        return [self._resolve_step("smote", SMOTE()), self._resolve_step("tomek", TomekLinks(sampling_strategy="all"))]


@dataclass(kw_only=True, eq=False)
class SMOTEENN(SMOTEChain):
    """Runs `SMOTE`, and then `EditedNearestNeighbours` on every class.

    >>> df = spark.range(100).selectExpr("sqrt(id) + if(id < 10, 0, 9) as x", "int(id < 10) as label")
    >>> sampler = SMOTEENN()
    >>> _ = sampler.fit_resample(df)
    >>> sampler.report_.after
    {0: 90, 1: 90}
    """

    enn: EditedNearestNeighbours | None = define_param(
        None, _STEP_DOC.format("cleaning", 'EditedNearestNeighbours(sampling_strategy="all")')
    )

    def _get_given_steps(self) -> list[Sampler]:
        default_cleaner = EditedNearestNeighbours(sampling_strategy="all")
        return [self._resolve_step("smote", SMOTE()), self._resolve_step("enn", default_cleaner)]
