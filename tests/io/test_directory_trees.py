"""Generated directory trees: no row is skipped when one is read, and no unrelated file is lost when one is replaced."""

import io
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import event, example, given, settings
from hypothesis import strategies as st
from storage_fixtures import publish_rows, read_source, read_tree

from imbal_spark import ImbalSparkError
from imbal_spark.io.listing import FileLister
from imbal_spark.io.ownership import verify_owned_files
from imbal_spark.io.slices import Slice
from imbal_spark.runtime.file_system import LocalFileSystem

FILE_SYSTEM = LocalFileSystem()
DATA_NAMES = ["part-0.parquet", "part-1.parquet", "000000_0"]
UNRELATED_NAMES = ["notes.docx", "2024_01_budget.xlsx", "part-list.docx", "README.md", ".env", "_todo.docx"]
DIRECTORIES = ["", "day=1/", "day=2/", "day=1/region=a/", "day=2/docs/", "other=1/", "backup/", "_reports/"]


@st.composite
def generate_trees(draw):
    """Return what each path is: a consistent table, with up to three entries of any kind added anywhere."""
    layout = draw(st.sampled_from([[""], ["day=1/", "day=2/"], ["day=1/region=a/", "day=2/region=b/"]]))
    tree = {directory + draw(st.sampled_from(DATA_NAMES)): "data" for directory in layout}
    kinds = {"data": [*DATA_NAMES, "late.parquet"], "empty": DATA_NAMES, "unrelated": UNRELATED_NAMES}
    kinds |= {"marker": ["_SUCCESS"], "directory": ["day=0", "empty"]}
    for _ in range(draw(st.integers(0, 3))):
        kind = draw(st.sampled_from(list(kinds)))
        directory = draw(st.sampled_from([*layout, *DIRECTORIES[: -1 if kind in ("data", "empty") else None]]))
        tree[directory + draw(st.sampled_from(kinds[kind]))] = kind
    return tree


def write_tree(root, tree):
    """Each data file has one row, which holds the file's own path."""
    for path, kind in tree.items():
        buffer = io.BytesIO(b"PK my own work" if kind == "unrelated" else b"")
        if kind == "data":
            pd.DataFrame({"file": [path]}).to_parquet(buffer)
        if kind == "directory":
            FILE_SYSTEM.make_directory(f"{root}/{path}")
        else:
            FILE_SYSTEM.write_bytes(f"{root}/{path}", buffer.getvalue())


def select_paths(tree, *kinds):
    return sorted(path for path, kind in tree.items() if kind in kinds)


def assert_names_a_file(error, tree):
    event("refused")
    assert any(path in str(error) for path in select_paths(tree, "data", "empty", "unrelated"))


@settings(max_examples=300)
@given(generate_trees())
def test_every_data_file_is_listed_or_named_and_no_unrelated_file_is_owned(tree):
    with tempfile.TemporaryDirectory() as root:
        write_tree(root, tree)
        lister = FileLister(FILE_SYSTEM, {})
        try:
            listed = [file.path for partition in lister.list_partitions(root) for file in lister.list_files(partition)]
            assert {f"{root}/{path}" for path in select_paths(tree, "data", "empty")} <= set(listed)
        except ImbalSparkError as error:
            assert_names_a_file(error, tree)
        for path in select_paths(tree, "unrelated"):
            with pytest.raises(ImbalSparkError, match="would be deleted"):
                verify_owned_files(FILE_SYSTEM, root, [FILE_SYSTEM.get_entry(f"{root}/{path}")], "parquet")


@pytest.mark.slow
def test_a_job_reads_every_row_of_a_tree_and_replaces_only_its_data(spark):
    outcomes = set()

    @settings(max_examples=25)
    @given(generate_trees(), st.booleans())
    @example({"day=1/part-0.parquet": "data", "day=2/000000_0": "data", "day=2/_todo.docx": "unrelated"}, True)
    def check_tree(tree, is_sliced):
        with tempfile.TemporaryDirectory() as parent:
            write_tree(root := Path(parent, "table"), tree)
            try:
                assert sorted(row.file for row in read_source(spark, path=root)[1]) == select_paths(tree, "data")
                assert not select_paths(tree, "empty")
                outcomes.add("read")
            except ImbalSparkError as error:
                assert_names_a_file(error, tree)
                outcomes.add("read refused")
            before, table_slice = read_tree(root), Slice(where={"day": 1} if is_sliced else {})
            try:
                publish_rows(spark.sql("select 'new' as file, 1 as day"), table_slice, path=root)
            except ImbalSparkError:
                assert read_tree(root) == before
                outcomes.add("write refused")
                return
            retained = select_paths(tree, "unrelated")
            retained += [path for path in select_paths(tree, "data") if is_sliced and not path.startswith("day=1/")]
            assert {path: read_tree(root).get(path) for path in retained} == {path: before[path] for path in retained}
            assert [row.file for row in read_source(spark, table_slice, path=root)[1]] == ["new"]
            outcomes.add("written")

    check_tree()
    assert outcomes == {"read", "read refused", "written", "write refused"}
