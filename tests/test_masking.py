"""Option values and URL queries are masked unless they are known to contain no secret."""

import pytest

from imbal_spark import ImbalSparkError
from imbal_spark.masking import mask_config, mask_text


@pytest.mark.parametrize(
    "path",
    [
        "s3a://bucket/t?token=hunter2",
        "https://host/t?x=1&pwd=hunter2&y=2",
        "https://host/t?hunter2",
        "https://hunter2@host/t",
        "/data/t&pwd=hunter2",
        "jdbc:sqlserver://host;user=me;password=hunter2",
        "s3a://key:hunter2/more@bucket/t",
    ],
)
def test_secrets_in_paths_are_masked_in_configs_and_errors(path):
    config = {"input": {"path": path}}
    assert "hunter2" not in f"{mask_config(config)} {ImbalSparkError(f'There is nothing at {path}.')}"
    assert "hunter2" not in mask_text(f"Spark cannot open {path.replace('?', '%3F')}", config)


def test_only_allowlisted_options_and_paths_without_secrets_are_shown():
    options = {"keyMaterial": "k-1234", "connectionString": "c-1234", "props": "password=p-1234", "SEP": ";"}
    config = {"input": {"path": "abfss://container@account/t/day=1", "options": options}}
    masked_options = {"keyMaterial": "***", "connectionString": "***", "props": "***", "SEP": ";"}
    assert mask_config(config) == {"input": {**config["input"], "options": masked_options}}
    assert mask_text("bad value k-1234; try password=p-1234", config) == "bad value ***; try ***"
