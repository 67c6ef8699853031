import pytest
from helpers import make_blobs

from imbal_spark.app import cli


@pytest.fixture
def run_cli(spark, tmp_path, capsys):
    """Return a function that runs a command line, with ~ as the temporary directory, and returns its output."""
    make_blobs((950, 50), gap=2).to_parquet(tmp_path / "in.parquet")

    def run_command(command, *extra_args, expected_status=0):
        exit_status = cli.run_command([arg.replace("~", str(tmp_path)) for arg in [*command.split(), *extra_args]])
        stdout, stderr = capsys.readouterr()
        assert exit_status == expected_status, stderr
        return stdout + stderr

    return run_command
