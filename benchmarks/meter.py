"""Starts a local Spark session, and measures the time, Spark jobs, scans, shuffle size and memory of a call."""

import json
import os
import platform
import re
import shutil
import socket
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
from pyspark.sql import SparkSession
from results import CORE_COUNT

os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)


def read_cpu_model():
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else None
    return re.sub(r"\(\w+\)| Processor| CPU", "", match[1]) if match else platform.processor()


class Meter:
    def __init__(self, work_directory):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.connect_port = probe.getsockname()[1]
        settings = {
            "spark.driver.memory": "8g",
            "spark.ui.showConsoleProgress": "false",
            "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
            "spark.connect.grpc.binding.address": "127.0.0.1",
            "spark.connect.grpc.binding.port": str(self.connect_port),
        }
        self.spark = SparkSession.builder.master(f"local[{CORE_COUNT}]").config(map=settings).getOrCreate()
        self.spark.sparkContext.setLogLevel("ERROR")
        self.output_path = str(Path(work_directory, "out"))

    def write_output(self, df):
        shutil.rmtree(self.output_path, ignore_errors=True)
        df.write.parquet(self.output_path)

    def measure_fastest(self, function, row_count, repeat_count=1):
        """Return the measurement of the fastest of `repeat_count` calls, with the dict that `function` may return."""
        measurements = (self._measure_call(function, row_count) for _ in range(repeat_count))
        return min(measurements, key=lambda measurement: measurement["seconds"])

    def _measure_call(self, function, row_count):
        last_job_id = max((job["jobId"] for job in self._query_status("jobs")), default=-1)
        peak_memory, finished = {"worker_mb": 0, "driver_mb": 0}, threading.Event()
        monitor = threading.Thread(target=_track_peak_memory, args=(peak_memory, finished))
        monitor.start()
        start_time = time.perf_counter()
        try:
            details = function()
        finally:
            seconds = time.perf_counter() - start_time
            finished.set()
            monitor.join()
        time.sleep(0.2)  # Spark's listener processes events asynchronously
        jobs = [job for job in self._query_status("jobs") if job["jobId"] > last_job_id]
        stage_ids = {stage_id for job in jobs for stage_id in job["stageIds"]}
        stages = [stage for stage in self._query_status("stages?status=complete") if stage["stageId"] in stage_ids]
        return {
            "seconds": seconds,
            "jobs": len(jobs),
            "scans": row_count and sum(stage["inputRecords"] for stage in stages) / row_count,
            "shuffled_mb": sum(stage["shuffleWriteBytes"] for stage in stages) >> 20,
            **self._summarize_heavy_stages(stages[::-1]),
            **peak_memory,
            **(details if isinstance(details, dict) else {}),
        }

    def _summarize_heavy_stages(self, stages):
        """Return the task counts and the skew of the stages with over a second and a tenth of all task time."""
        total_milliseconds = sum(stage["executorRunTime"] for stage in stages)
        heavy_stages = [stage for stage in stages if stage["executorRunTime"] > max(1000, total_milliseconds / 10)]
        skews = [self._compute_skew(stage["stageId"]) for stage in heavy_stages]
        return {
            "fewest_tasks": min((stage["numTasks"] for stage in heavy_stages), default=None),
            "skew": max(skews, default=None),
            "heavy_stages": [
                f"{stage.get('description', 'write')}: {stage['executorRunTime'] / 1000:.1f} core-s "
                f"({stage['executorCpuTime'] / 1e9:.1f} in the JVM), {stage['numTasks']} tasks, skew {skew:.1f}"
                for stage, skew in zip(heavy_stages, skews)
            ],
        }

    def _compute_skew(self, stage_id):
        """Return the time of the stage's slowest task divided by the median."""
        median, maximum = self._query_status(f"stages/{stage_id}/0/taskSummary?quantiles=0.499,1")["executorRunTime"]
        return maximum / max(median, 1)

    def _query_status(self, endpoint):
        """Return the response of the session's REST API."""
        context = self.spark.sparkContext
        port = context.uiWebUrl.rpartition(":")[2]
        url = f"http://127.0.0.1:{port}/api/v1/applications/{context.applicationId}/{endpoint}"
        with build_opener(ProxyHandler({})).open(url) as response:
            return json.load(response)


def _track_peak_memory(peak_memory, finished):
    """Update `peak_memory` with the resident size of the driver and of the largest worker, until `finished` is set."""
    driver, workers = psutil.Process(), []
    for iteration in count():
        with suppress(psutil.Error):
            if iteration % 10 == 0:
                workers = [child for child in driver.children(recursive=True) if "python" in child.name()]
            for key, processes in (("driver_mb", [driver]), ("worker_mb", workers)):
                peak_memory[key] = max([peak_memory[key], *(process.memory_info().rss >> 20 for process in processes)])
        if finished.wait(0.1):
            return
