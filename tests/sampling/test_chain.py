"""SamplerChain, and the rows that each sampler reports as removed."""

import numpy as np
import pytest
from helpers import collect_ids, collect_multiset, compute_distances, expect_error, make_blobs

import imbal_spark as im

FRAME = make_blobs((240, 60))
FEATURES = ["x0", "x1", "x2"]


@pytest.fixture(scope="module")
def df(spark):
    return spark.createDataFrame(FRAME)


@pytest.fixture(scope="module")
def fitted_chain(df):
    steps = [im.TomekLinks(), im.SMOTE(sampling_strategy=0.5), im.RandomUnderSampler()]
    chain = im.SamplerChain(steps, label_col="fraud", random_state=3)
    return chain, chain.fit_resample(df.withColumnRenamed("label", "fraud"))


@pytest.mark.contract
@pytest.mark.smoke
def test_a_chain_gives_the_rows_of_its_steps_in_sequence(df, fitted_chain):
    chain, result = fitted_chain
    expected = df.withColumnRenamed("label", "fraud")
    for step in chain.samplers:
        expected = step.clone(label_col="fraud", random_state=3).fit_resample(expected)
    assert collect_multiset(result) == collect_multiset(expected)
    assert [report.sampler for report in chain.step_reports_] == ["TomekLinks", "SMOTE", "RandomUnderSampler"]
    assert (chain.report_.before, chain.report_.after) == ({0: 240, 1: 60}, chain.step_reports_[-1].after)
    assert not hasattr(chain.samplers[0], "report_")


@pytest.mark.contract
@pytest.mark.smoke
def test_the_removed_rows_of_a_chain_are_those_that_its_result_lacks(fitted_chain):
    chain, result = fitted_chain
    removed = chain.removed_rows_.collect()
    assert sorted([row.id for row in removed] + collect_ids(result.where("id >= 0"))) == list(range(300))
    counts = [sum(row.removed_by == report.sampler for row in removed) for report in chain.step_reports_]
    assert counts == [report.removed for report in chain.step_reports_]
    assert {(row.removed_by, row.removal_neighbor is None) for row in removed} == {
        ("TomekLinks", False),
        ("RandomUnderSampler", True),
    }


@pytest.mark.parametrize(
    ("sampler", "strategy"),
    [
        (im.TomekLinks(sampling_strategy="all"), "driver"),
        pytest.param(im.EditedNearestNeighbours(), "shuffle", marks=pytest.mark.slow),
        pytest.param(im.NeighbourhoodCleaningRule(), "driver", marks=pytest.mark.slow),
    ],
    ids=["tomek", "enn", "ncr"],
)
def test_a_cleaned_row_names_a_near_row_of_another_class(df, force_execution_strategy, sampler, strategy):
    force_execution_strategy(strategy)
    kept_ids, removed = collect_ids(sampler.fit_resample(df)), sampler.removed_rows_.collect()
    assert len(removed) == sampler.report_.removed > 0
    assert sorted(kept_ids + [row.id for row in removed]) == list(range(300))
    nearest = np.argsort(compute_distances(FRAME, FEATURES), axis=1)[:, :3]
    for row in removed:
        neighbor = row.removal_neighbor
        assert neighbor.label != row.label
        assert neighbor.x0 == FRAME.x0[neighbor.id]
        assert neighbor.id in nearest[row.id] or row.id in nearest[neighbor.id]


@pytest.mark.parametrize("sampler", [im.NearMiss(), im.RandomUnderSampler(), im.RandomOverSampler()], ids=type)
@pytest.mark.slow
def test_removed_and_kept_duplicates_add_up_to_the_input(df, sampler):
    source = df.drop("id").union(df.drop("id").where("x0 > 0"))
    result = sampler.fit_resample(source)
    kept = (result.where("not is_synthetic") if "is_synthetic" in result.columns else result).select(source.columns)
    assert collect_multiset(kept) + collect_multiset(sampler.removed_rows_.select(source.columns)) == collect_multiset(
        source
    )


def test_a_step_keeps_each_parameter_that_it_sets_even_to_the_default():
    smote, tomek = im.SMOTETomek(random_state=7, scale=None, smote=im.SMOTE(random_state=0)).clone().list_steps()
    assert (smote.random_state, smote.scale, tomek.random_state, tomek.sampling_strategy) == (0, None, 7, "all")


def test_a_nested_chain_passes_its_parameters_on_but_no_ratio_to_a_cleaning_step():
    chain = im.SamplerChain([im.TomekLinks(), im.SMOTEENN()], label_col="y", sampling_strategy=0.3, weight_col="w")
    steps = chain.list_steps()
    assert [(step.label_col, step.sampling_strategy) for step in steps] == [("y", "auto"), ("y", 0.3), ("y", "all")]
    assert [getattr(step, "weight_col", None) for step in steps] == ["w", None, "w"]


def test_a_chain_calls_the_fit_resample_of_a_subclass(df):
    class FirstRowsSampler(im.RandomUnderSampler):
        def fit_resample(self, df):
            return super().fit_resample(df.where("id < 100"))

    assert max(collect_ids(im.SamplerChain([FirstRowsSampler()]).fit_resample(df))) < 100


@pytest.mark.parametrize("samplers", [[], im.SMOTE(), ["smote"]], ids=["empty", "no list", "name"])
def test_invalid_steps_are_refused(samplers):
    with expect_error("samplers must be a nonempty list"):
        im.SamplerChain(samplers).validate_params()


def test_the_call_of_imbalanced_learn_names_the_call_that_works():
    with expect_error("not (X, y)", "SMOTE(label_col=", "createDataFrame"):
        im.SMOTE().fit_resample(FRAME[FEATURES], FRAME.label)
