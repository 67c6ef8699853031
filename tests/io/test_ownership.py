"""Which files a job may delete, and which paths are one location. None of it needs Spark."""

import pytest
from helpers import expect_error

from imbal_spark.io import ownership
from imbal_spark.runtime.file_system import LocalFileSystem

FILE_SYSTEM = LocalFileSystem()
SPARK_PART = "part-00000-0b5e9a52-8c0f-4f0e-9d53-1f2a3b4c5d6e-c000"


def verify_target(directory, path, content, file_format="parquet"):
    FILE_SYSTEM.write_bytes(f"{directory}/{path}", content)
    files = [entry for entry in FILE_SYSTEM.list_tree(str(directory)) if not entry.is_directory]
    ownership.verify_owned_files(FILE_SYSTEM, str(directory), files, file_format)
    return len(files)


@pytest.mark.parametrize(
    ("path", "content", "file_format"),
    [
        ("team=risk/docs/notes.docx", b"PK", "parquet"),
        ("team=risk/notes.txt", b"", "parquet"),
        ("team=risk/backup/part-0.parquet", b"PAR1", "parquet"),
        ("2024_01_budget.xlsx", b"PK", "parquet"),
        ("2024_01_budget.csv", b"a,b", "csv"),
        ("part-list.docx", b"PK", "parquet"),
        ("part-1.csv", b"a,b", "csv"),
        ("part-00000.parquet", b"my notes", "parquet"),
        ("2024_01.parquet", b"PAR1", "parquet"),
        ("data_2023.parquet", b"PAR1", "parquet"),
        ("customers.parquet", b"PAR1", "parquet"),
        ("_reports/mine.docx", b"PK", "parquet"),
        ("_reports/mine.json", b"{}", "json"),
        ("_temporary/mine.docx", b"PK", "parquet"),
        (".git/config", b"", "parquet"),
        ("_committed_notes.txt", b"mine", "parquet"),
        ("region=eu/_delta_log/0.json", b"{}", "parquet"),
    ],
)
def test_a_file_that_is_not_verified_table_data_is_named_in_a_refusal(tmp_path, path, content, file_format):
    with expect_error(path, "would be deleted"):
        verify_target(tmp_path, path, content, file_format)


@pytest.mark.parametrize(
    ("path", "content", "file_format"),
    [
        (f"{SPARK_PART}.snappy.parquet", b"", "parquet"),
        (f"day=1/{SPARK_PART.replace('-c000', '.c000')}.csv.gz", b"", "csv"),
        (f"_temporary/0/attempt_1/{SPARK_PART}.json", b"{", "json"),
        ("000000_0_copy_1", b"ORC.", "orc"),
        ("part-0.parquet", b"PA", "parquet"),
        ("day=1/export.parquet", b"PAR1", "parquet"),
        ("_reports/rebalance-20240131T120000-0a1b2c.html", b"<", "parquet"),
        ("._SUCCESS.crc", b"crc", "parquet"),
    ],
)
def test_table_data_and_job_files_may_be_deleted(tmp_path, path, content, file_format):
    assert verify_target(tmp_path, path, content, file_format) == 1


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("hdfs://nn/x", "hdfs://nn:8020/x"),
        ("hdfs://NN:8020/x/", "webhdfs://nn:9870//x/y/.."),
        ("s3://bucket/x", "s3a://bucket/x/day=1"),
        ("s3n://bucket/x/y", "s3a://bucket"),
        ("abfss://c@a.dfs.core.windows.net/x", "wasbs://c@a.blob.core.windows.net/x"),
        ("dbfs:/x", "/dbfs/x"),
        ("dbfs:/Volumes/a/b/c", "/Volumes/a/b/c"),
        ("file:///data/x", "/data/y/../x"),
    ],
)
def test_spellings_of_one_location_overlap(source, target):
    with expect_error("is, contains or lies inside"):
        ownership.reject_overlap(target, "output", ["s3://other/x", source])


def test_a_link_overlaps_with_its_destination_and_a_sibling_does_not(tmp_path):
    (tmp_path / "link").symlink_to(source := tmp_path / "in")
    ownership.reject_overlap(f"{source}2", "output", [str(source)])
    with expect_error("is, contains or lies inside"):
        ownership.reject_overlap(str(tmp_path / "link/inner"), "output", [str(source)])


@pytest.mark.parametrize("marker", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/hoodie.properties"])
@pytest.mark.parametrize("inner_path", ["day=2024-01-02", "data/new/deeper", "_reports"])
def test_any_path_inside_a_table_format_is_refused(tmp_path, marker, inner_path):
    FILE_SYSTEM.write_bytes(f"{tmp_path}/table/{marker}", b"{}")
    with expect_error(f"table {tmp_path}/table,", "--where", "--date-col"):
        ownership.reject_enclosing_table(FILE_SYSTEM, f"{tmp_path}/table/{inner_path}", "output", allow_root=True)
