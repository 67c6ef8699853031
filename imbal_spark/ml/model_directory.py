"""The layout of a saved model, and its verification through Spark's readers, so that any path of the cluster works.

PATH/metadata     one line of JSON, from which Spark's Pipeline reader takes the class
PATH/state/0, 1   two generations; a save writes the unused directory, and only then empties the other
PATH/stages/      the Spark ML stages that the model wraps, by generation
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from imbal_spark.errors import ImbalSparkError
from imbal_spark.runtime.file_system import resolve_path
from imbal_spark.runtime.paths import escape_glob, find_relative_path, normalize_location
from imbal_spark.runtime.spark_errors import DAMAGED_FILE_PATTERN, convert_to_input_error

STATE_SCHEMA = "generation long, version long, part long, content binary"
MODEL_DIRECTORIES = ("metadata", "state", "stages")
_PART_FILE = re.compile(r"/part-\d{5}(-[^/]*-c\d{3}[^/]*)?$")


def _list_files(spark: SparkSession, path: str) -> tuple[DataFrame | None, list[str]]:
    """Return a DataFrame of the nonempty files under `path`, and the paths of all files, empty ones too."""
    reader = spark.read.format("binaryFile").option("recursiveFileLookup", "true")
    with convert_to_input_error(f"Cannot list {path}. Check the path."), suppress(AnalysisException):
        # Named once, a path that does not exist makes Spark 4 log a stack trace.
        files = reader.load([escape_glob(path)] * 2)
        return files, sorted({unquote(file) for file in files.inputFiles()})
    return None, []


@dataclass(frozen=True)
class StoredState:
    """The newest readable generation of a saved model, and the files that could not be read."""

    rows: DataFrame | None = None
    generation: int | None = None
    damaged_files: tuple[str, ...] = ()


def read_state(spark: SparkSession, path: str) -> StoredState | None:
    files, paths = _list_files(spark, f"{path}/state")
    if not files or not (paths := [file for file in paths if _PART_FILE.search(file)]):
        return None
    reader = spark.read.schema(STATE_SCHEMA).options(ignoreCorruptFiles=False, ignoreMissingFiles=False)

    def read_generation(file_paths: list[str]) -> tuple[DataFrame, int | None]:
        rows = reader.parquet(*map(escape_glob, file_paths))
        generation = rows.selectExpr("max(generation)").collect()[0][0]
        return rows.where(F.col("generation") == generation), generation

    with suppress(Exception):
        rows, generation = read_generation(paths)
        if generation is not None:
            return StoredState(rows, generation)
    # Spark skips an empty file, and does not say on which of several it failed.
    readable = [unquote(row.path) for row in files.select("path").distinct().collect()]
    readable = [file for file in paths if normalize_location(file) in set(map(normalize_location, readable))]
    for file in list(readable):
        try:
            read_generation([file])
        except Exception as error:
            if not re.search(DAMAGED_FILE_PATTERN, str(error)):
                raise
            readable.remove(file)
    damaged_files = tuple(file for file in paths if file not in readable)
    if not readable:
        return StoredState(damaged_files=damaged_files)
    return StoredState(*read_generation(readable), damaged_files)


def check_destination(spark: SparkSession, path: str, overwrite: bool, overwrite_advice: str) -> StoredState | None:
    """Only a model may be replaced, and only on request. A save deletes nothing outside MODEL_DIRECTORIES."""
    if (state := read_state(spark, path)) and not overwrite:
        raise ImbalSparkError(f"A model is saved at {path} already. {overwrite_advice}")
    root = resolve_path(spark, path)
    for file in _list_files(spark, path)[1]:
        names = find_relative_path(root, file) or ("",)
        is_replaced = names[0] in MODEL_DIRECTORIES
        # A first save that failed may have left wrapped stages behind.
        if not (_PART_FILE.search(file) if is_replaced else state) or (not state and names[0] != "stages"):
            raise ImbalSparkError(
                f"{path} holds {file}, which is not part of a saved model. Move it, or choose another path."
            )
    return state
