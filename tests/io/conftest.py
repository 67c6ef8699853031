import pytest


@pytest.fixture
def set_session_conf(spark):
    """Change a session setting until the end of the test."""
    previous_values = {}

    def set_value(name, value):
        previous_values.setdefault(name, spark.conf.get(name, None))
        spark.conf.set(name, value)

    yield set_value
    for name, value in previous_values.items():
        spark.conf.unset(name) if value is None else spark.conf.set(name, value)
