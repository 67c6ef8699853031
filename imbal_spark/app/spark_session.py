"""The command line's Spark session: the running one if there is one, and otherwise a quiet local one."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

from imbal_spark.errors import ImbalSparkError

_PLATFORM = ("PYSPARK_GATEWAY_PORT", "SPARK_REMOTE", "DATABRICKS_RUNTIME_VERSION")
# A short job ends before the JVM's optimising compiler has repaid the time that it takes.
_SMALL_BYTES, _QUICK_COMPILER = 16 << 20, " -XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=512m"


def require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=f"{home}/bin" if home else None)
    shown = subprocess.run([java, "-version"], capture_output=True, text=True).stderr if java else ""
    if not (version := re.search(r'version "(\d+)', shown)) or int(version[1]) < 17:
        raise ImbalSparkError("Spark needs Java 17 or newer: install it, and put it on PATH or set JAVA_HOME.")


def get_session(job: str, spark_conf: dict[str, str], *, uses_tables: bool, source: str | None) -> SparkSession:
    """The session is never stopped here: it may be the platform's, and one that starts here ends with the process."""
    running = SparkSession.getActiveSession()
    is_provided = bool(running) or any(variable in os.environ for variable in _PLATFORM)
    if is_provided and spark_conf:
        raise ImbalSparkError(
            "--conf and --packages configure a Spark session that imbal-spark starts, and this one is provided. Give "
            "them to spark-submit, before the script's name, or set them on the cluster."
        )
    if running:
        return running
    builder = SparkSession.builder
    if "SPARK_REMOTE" in os.environ or (is_provided and not uses_tables):
        return builder.getOrCreate()
    from pyspark import SparkContext

    spark_context = SparkContext.getOrCreate() if is_provided else _start_context(job, spark_conf, _is_small(source))
    # Spark's default catalog forgets its tables when the process ends.
    if uses_tables and not spark_context.getConf().contains("spark.sql.catalogImplementation"):
        builder = builder.enableHiveSupport()
    return builder.getOrCreate()


def _is_small(source: str | None) -> bool:
    """Whether the input is a local file or directory that is known to be small."""
    if not source or not os.path.exists(source):
        return False
    sizes = (path.stat().st_size for path in chain([Path(source)], Path(source).rglob("*")) if os.path.isfile(path))
    return all(total <= _SMALL_BYTES for total in accumulate(sizes))


def _start_context(job: str, spark_conf: dict[str, str], is_small: bool) -> Any:
    from pyspark import SparkConf, SparkContext
    from pyspark.java_gateway import launch_gateway

    require_java()
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    # Whoever has configured Spark may mean a cluster, and keeps their own settings and Spark's log.
    conf_directory = os.environ.get("SPARK_CONF_DIR") or f"{os.environ.get('SPARK_HOME')}/conf"
    is_local = "PYSPARK_SUBMIT_ARGS" not in os.environ and not Path(conf_directory, "spark-defaults.conf").exists()
    settings = {"spark.app.name": f"imbal-spark {job}"}
    if is_local and spark_conf.get("spark.master", "local").startswith("local"):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        settings |= _build_local_settings(is_small)
    conf = SparkConf().setAll(list((settings | spark_conf).items()))
    with tempfile.TemporaryFile("w+") as log:
        # In its own session the JVM outlives a SIGTERM to the process group, so the job can still write its audit row.
        # A failure reaches Python as an exception, so a local JVM's log is not shown.
        output = {"stderr": log, "stdout": log} if is_local else {}
        try:
            gateway = launch_gateway(conf, {"start_new_session": True, **output})
        except Exception as error:
            log.seek(0)
            raise RuntimeError(f"Spark did not start: {log.read()}") from error
    return SparkContext(conf=conf, gateway=gateway)


def _build_local_settings(is_small: bool) -> dict[str, str]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    return {
        "spark.driver.memory": f"{min(8, max(1, memory >> 32))}g",
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC" + _QUICK_COMPILER * is_small,
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": str(4 * (os.cpu_count() or 1)),
    }
