import pytest
from compatibility.record import FIXTURE_DIRECTORY, read_input


@pytest.fixture(scope="session")
def recorded_input(spark):
    return read_input(spark, FIXTURE_DIRECTORY)
