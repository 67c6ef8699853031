import numpy as np
import pytest
from helpers import make_blobs
from sklearn.utils.class_weight import compute_class_weight

from imbal_spark import ClassWeighter

pytestmark = pytest.mark.contract


@pytest.mark.smoke
def test_each_weighting_scheme_follows_its_formula(spark):
    df = spark.createDataFrame(frame := make_blobs((160, 30, 10)))

    def fit_weights(**params):
        return np.array(list(ClassWeighter(**params).fit(df).weights_.values()))

    balanced = compute_class_weight("balanced", classes=np.arange(3), y=frame.label)
    square_root, effective = fit_weights(class_weight="sqrt"), fit_weights(class_weight="effective", beta=0.9)
    assert fit_weights() == pytest.approx(balanced)
    assert square_root / square_root[0] == pytest.approx(np.sqrt(balanced / balanced[0]))
    assert effective[2] / effective[0] == pytest.approx((1 - 0.9**160) / (1 - 0.9**10))
    assert fit_weights(class_weight={2: 7}).tolist() == [1, 1, 7]


def test_a_null_or_unseen_label_has_weight_1(spark):
    model = ClassWeighter(label_col="a.b").fit(spark.createDataFrame([("x",)] * 3 + [("y",)], ["a.b"]))
    weighted = model.transform(spark.createDataFrame([("y",), (None,), ("new",)], ["a.b"]))
    assert [row.class_weight for row in weighted.collect()] == [2, 1, 1]


def test_transform_accepts_a_label_of_another_type(spark):
    model = ClassWeighter().fit(spark.range(100).selectExpr("int(id < 20) as label"))
    string_labels = spark.createDataFrame([("1",), ("unknown",), ("0",)], "label string")
    assert [row.class_weight for row in model.transform(string_labels).collect()] == [2.5, 1, 0.625]
