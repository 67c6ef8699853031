"""One Spark session for the tests and for the examples in docstrings.

IMBAL_SPARK_SESSION=connect runs on a Spark Connect session that, like serverless, does not support caching,
checkpoints or configuration changes. IMBAL_SPARK_JARS names a directory with the Delta and Iceberg jars.
"""

import os
import socket
import sys
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import settings
from pyspark.sql import SparkSession

import imbal_spark
from imbal_spark.runtime import packed_rows

os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # LightGBM's idle threads would spin on cores that Spark needs
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
CONNECT = os.environ.get("IMBAL_SPARK_SESSION") == "connect"
# What these directories test differs the most between sessions and versions, so all their contract tests are `smoke`.
SMOKE_DIRECTORIES = [Path(__file__).parent / "tests" / name for name in ("app", "io")]
# Compiling a query takes longer than running it on a small table. The suites of other environments do compile.
USES_CODE_GENERATION = any(f"IMBAL_SPARK_{name}" in os.environ for name in ("FLOOR", "JARS", "DATA"))
INTERPRETED_EXPRESSIONS = {"spark.sql.codegen.wholeStage": "false", "spark.sql.codegen.factoryMode": "NO_CODEGEN"}


def _raise_not_supported(*_, **__):
    raise RuntimeError("[NOT_SUPPORTED_WITH_SERVERLESS] this is not supported on serverless compute")


def _build_warehouse_config(base_directory):
    return {
        "spark.jars": ",".join(map(str, Path(os.environ["IMBAL_SPARK_JARS"]).glob("*.jar"))),
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension,"
        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.catalog.ice": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.ice.type": "hadoop",
        "spark.sql.catalog.ice.warehouse": str(base_directory / "iceberg"),
        "spark.databricks.delta.snapshotPartitions": "1",
        # Delta 4.1.0 cannot read its own checkpoints on Spark 4.1.4 (NoSuchMethodError).
        "spark.databricks.delta.properties.defaults.checkpointInterval": "1000",
        "spark.sql.catalogImplementation": "hive",
        "spark.hadoop.javax.jdo.option.ConnectionURL": f"jdbc:derby:{base_directory}/metastore;create=true",
    }


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    base_directory = tmp_path_factory.mktemp("spark")
    config = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.ui.retainedStages": "100000",  # test_costs reads stages, and Spark evicts skipped ones first
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "2g",
        # With tables this small, the optimizing JIT compiler costs more time than it saves.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=512m -XX:+UseSerialGC "
        f"-Dderby.system.home={base_directory}",
        "spark.sql.shuffle.partitions": "4",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.warehouse.dir": str(base_directory / "warehouse"),
        "spark.python.sql.dataFrameDebugging.enabled": "false",  # it costs a JVM call for every expression
        **({} if USES_CODE_GENERATION else INTERPRETED_EXPRESSIONS),
        **(_build_warehouse_config(base_directory) if "IMBAL_SPARK_JARS" in os.environ else {}),
    }
    if CONNECT:
        with socket.socket() as port_socket:
            port_socket.bind(("127.0.0.1", 0))
            port = port_socket.getsockname()[1]
        config |= {"spark.connect.grpc.binding.address": "127.0.0.1", "spark.connect.grpc.binding.port": str(port)}
        config["spark.plugins"] = "org.apache.spark.sql.connect.SparkConnectPlugin"
    session = SparkSession.builder.master("local[2]").config(map=config).getOrCreate()
    with pytest.MonkeyPatch.context() as patch:
        if CONNECT:
            from pyspark.sql.connect import conf, dataframe
            from pyspark.sql.connect.session import SparkSession as ConnectSession

            patch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")
            patch.setenv("SPARK_REMOTE", f"sc://127.0.0.1:{port}")
            patch.setenv("SPARKML_TEMP_DFS_PATH", str(base_directory / "scratch"))
            session = ConnectSession.builder.remote(os.environ["SPARK_REMOTE"]).getOrCreate()
            for name in ("persist", "cache", "checkpoint", "localCheckpoint"):
                patch.setattr(dataframe.DataFrame, name, _raise_not_supported, raising=False)  # 3.5 has no checkpoints
            patch.setattr(conf.RuntimeConf, "set", _raise_not_supported)
        yield session
        session.stop()


@pytest.fixture
def force_execution_strategy(monkeypatch):
    """Return a function that lowers DRIVER_BYTES and CHUNK_BYTES, so that a small table uses the given strategy."""

    def set_memory_limits(name, chunk_bytes=40_000):
        if name != "driver":
            monkeypatch.setattr(packed_rows, "DRIVER_BYTES", {"streaming": 24_000, "shuffle": 0}[name])
            monkeypatch.setattr(packed_rows, "CHUNK_BYTES", chunk_bytes)

    return set_memory_limits


@pytest.fixture(autouse=True)
def _populate_doctest_namespace(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        public_names = {name: getattr(imbal_spark, name) for name in imbal_spark.__all__}
        doctest_namespace.update(public_names, pd=pd, spark=request.getfixturevalue("spark"))


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("contract") and any(map(item.path.is_relative_to, SMOKE_DIRECTORIES)):
            item.add_marker(pytest.mark.smoke)
        if item.get_closest_marker("classic") and CONNECT:
            item.add_marker(pytest.mark.skip(reason="needs a classic session"))
