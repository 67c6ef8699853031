"""A standalone master and two workers on loopback, whose Python environment has no packages installed."""

import os
import socket
import subprocess
import time
import venv
import zipfile
from pathlib import Path

import pandas as pd
import pyspark
import pytest
from helpers import make_blobs

pytestmark = pytest.mark.cluster
ROOT, BIN = Path(__file__).parents[1], Path(pyspark.__file__).parent / "bin"
SETTINGS = ["spark.ui.enabled=false", "spark.driver.host=127.0.0.1", "spark.sql.shuffle.partitions=4"]
SETTINGS += [f"spark.{role}.extraJavaOptions=-XX:TieredStopAtLevel=1" for role in ("driver", "executor")]


def find_free_port():
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        return str(port_socket.getsockname()[1])


@pytest.fixture(scope="module")
def spark_submit(tmp_path_factory):
    base_directory, port = tmp_path_factory.mktemp("cluster"), find_free_port()
    venv.create(base_directory / "python", symlinks=True)
    python, master = str(base_directory / "python/bin/python"), f"spark://127.0.0.1:{port}"
    assert subprocess.run([python, "-c", "import imbal_spark"], cwd=base_directory, capture_output=True).returncode
    env = {**os.environ, "SPARK_HOME": str(BIN.parent), "SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": python}
    env["SPARK_DAEMON_JAVA_OPTS"] = "-XX:TieredStopAtLevel=1 -Dspark.master.rest.enabled=false"

    def start_daemon(class_name, *args):
        command = [
            BIN / "spark-class",
            f"org.apache.spark.deploy.{class_name}",
            "--host",
            "127.0.0.1",
            "--webui-port",
            find_free_port(),
            *args,
        ]
        return subprocess.Popen(
            command, env=env, cwd=base_directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    daemons = [start_daemon("master.Master", "--port", port)]
    time.sleep(3)
    daemons += [
        start_daemon("worker.Worker", "--cores", "1", "--memory", "2g", "--work-dir", base_directory / f"w{n}", master)
        for n in (1, 2)
    ]
    (base_directory / "deps").symlink_to(ROOT / "dist/deps")

    def submit_application(*args):
        dependency_args = ["--archives", f"{ROOT}/dist/deps.tar#deps", "--conf", "spark.executorEnv.PYTHONPATH=deps"]
        command = [
            BIN / "spark-submit",
            "--master",
            master,
            *dependency_args,
            *(argument for setting in SETTINGS for argument in ("--conf", setting)),
            *args,
        ]
        result = subprocess.run(
            command, env={**env, "PYTHONPATH": "deps"}, cwd=base_directory, capture_output=True, text=True, timeout=500
        )
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    yield submit_application
    for process in reversed(daemons):
        process.terminate()
        process.wait()


def test_a_job_reads_its_config_from_files_and_writes_a_table_that_the_next_job_reads(spark_submit, tmp_path):
    make_blobs((950, 50)).to_parquet(tmp_path / "in.parquet")
    (tmp_path / "job.toml").write_text(f'steps = ["smote"]\ninput.path = "{tmp_path}/in.parquet"\noutput.table = "t"')
    spark_submit("--files", tmp_path / "job.toml", ROOT / "jobs/rebalance.py", "--config", "job.toml")
    spark_submit(ROOT / "jobs/rebalance.py", "--input-table=t", f"--output={tmp_path}/out", "--steps=random_over")
    assert pd.read_parquet(tmp_path / "out").label.value_counts().tolist() == [950, 950]


def test_results_are_identical_after_an_executor_loss(spark_submit, tmp_path):
    make_blobs((2850, 150)).to_parquet(tmp_path / "in.parquet")
    stdout = spark_submit(ROOT / "tests/lose_an_executor.py", tmp_path)
    assert [line for line in stdout.splitlines() if "is_identical" in line] == [
        f"{name}: executor_killed=True, is_identical=True" for name in ("tomek", "smote", "bagging")
    ]


def test_the_package_runs_from_a_zip_with_an_unwritable_home_directory(tmp_path):
    with zipfile.ZipFile(tmp_path / "imbal_spark.zip", "w") as archive:
        for file in (ROOT / "dist/deps/imbal_spark").rglob("*.py"):
            archive.write(file, file.relative_to(ROOT / "dist/deps"))
    (libraries := tmp_path / "libraries").mkdir()
    for package_path in (ROOT / "dist/deps").iterdir():
        if not package_path.name.startswith("imbal_spark"):
            (libraries / package_path.name).symlink_to(package_path)
    venv.create(tmp_path / "python", symlinks=True)
    make_blobs((95, 5)).to_parquet(tmp_path / "in.parquet")
    env = {"HOME": "/dev/null", "PYTHONPATH": str(libraries), "PYSPARK_PYTHON": str(tmp_path / "python/bin/python")}
    env = {**os.environ, **env, "SPARK_HOME": str(BIN.parent), "SPARK_LOCAL_IP": "127.0.0.1"}
    command = [BIN / "spark-submit", "--py-files", "imbal_spark.zip", "--conf", SETTINGS[0], ROOT / "jobs/rebalance.py"]
    subprocess.run([*command, "--input=in.parquet", "--output=out", "--steps=smote"], env=env, cwd=tmp_path, check=True)
    assert len(pd.read_parquet(tmp_path / "out")) == 190
