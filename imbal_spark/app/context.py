"""The context of a job: its settings, its report, and checked access to its source and its target."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from imbal_spark.app.audit import validate_audit_table
from imbal_spark.app.config import Config, ConfigDict, parse_none_values
from imbal_spark.app.run_report import RunReport
from imbal_spark.classifiers.base import build_column_params
from imbal_spark.data.column_types import list_absolute_time_cols
from imbal_spark.data.table import ProfiledTable, profile_table
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.role_table import ColumnRoleTable
from imbal_spark.io.locations import TABLE_FORMATS
from imbal_spark.io.ownership import reject_table_format_directory, validate_document_directory
from imbal_spark.io.reconciliation import RowCounts
from imbal_spark.io.slices import format_dates
from imbal_spark.io.targets.publisher import Publisher
from imbal_spark.io.targets.trial_write import validate_directory_writable
from imbal_spark.runtime.file_system import get_file_system, resolve_path
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.paths import find_relative_path
from imbal_spark.runtime.spark_errors import convert_to_input_error

REPORT_SUBDIRECTORY = "_reports"  # inside an output directory, where readers skip it for its underscore
DEFAULT_REPORT_DIRECTORY = "imbal_reports"


@dataclass
class JobContext:
    spark: SparkSession
    config: Config
    report: RunReport
    exit_stack: ExitStack  # closed when the job ends, however it ends
    input_paths: list[str] = field(default_factory=list)
    _datasets: list[str] = field(default_factory=list)  # the paths of the input and the output, as far as known

    def validate_locations(self, output_path: str | None) -> None:
        """Locate the source, and refuse a report directory, audit table or scratch directory that cannot be used."""
        config, spark = self.config, self.spark
        if config.report.audit_table:
            validate_audit_table(spark, config.report.audit_table, [config.input.table, config.output.table])
            self.report.audit_table = config.report.audit_table
        self._datasets += [resolve_path(spark, path) for path in (config.input.path, output_path) if path]
        self._validate_side_directories()  # first, so that a missing source is reported
        self.input_paths += config.input.find_locations(spark)
        self._validate_side_directories()

    def validate_result(self, publisher: Publisher, df: DataFrame) -> None:
        publisher.validate_result(df)
        self._add_output_location(publisher)

    def _add_output_location(self, publisher: Publisher) -> None:
        if publisher.location and publisher.location not in self._datasets:
            self._datasets.append(publisher.location)
            self._validate_side_directories()

    def _validate_side_directories(self) -> None:
        """Check the report and scratch directories against the locations that are known so far."""
        config, spark, self.report.directory = self.config, self.spark, None
        if directory := config.report.dir:
            self.validate_report_directory(directory, "report directory", self._datasets)
            validate_directory_writable(get_file_system(spark, path := resolve_path(spark, directory)), path)
            self.report.directory = directory
        if directory := IntermediateStore(config.scratch_dir).scratch_dir:
            with convert_to_input_error(f"Cannot use the scratch directory {directory}."):
                path = resolve_path(spark, directory)
                reject_table_format_directory(get_file_system(spark, path), path, "scratch directory")
            for dataset in (*self._datasets, *self.input_paths):
                if find_relative_path(dataset, path) is not None:
                    raise ImbalSparkError(f"The scratch directory {directory} lies inside {dataset}. Choose another.")

    def validate_report_directory(self, directory: str, role: str, datasets: list[str]) -> None:
        with convert_to_input_error(f"Cannot use the {role} {directory}."):
            path = resolve_path(self.spark, directory)
            validate_document_directory(get_file_system(self.spark, path), path, role, [*datasets, *self.input_paths])

    def read_source(self, expected_types: dict[str, T.DataType] | None = None) -> DataFrame:
        config, store = self.config, self.exit_stack.enter_context(IntermediateStore(self.config.scratch_dir))
        with self.report.time_phase(self.spark, "read"):
            snapshot = config.input.read_snapshot(self.spark, config.slice, store, expected_types)
            missing_dates = config.slice.require_rows(snapshot.df, config.input) if config.slice.columns else []
        self.report.details |= {"source": snapshot.details, "slice": str(config.slice)}
        self.report.summary.append(f"Input: {config.input}" + f" ({config.slice})" * bool(config.slice.columns))
        if missing_dates:
            self.report.details["missing_dates"] = list(map(str, missing_dates))
            self.report.summary.append(f"No rows for {format_dates(missing_dates)}.")
        if ignored_paths := snapshot.details.get("ignored_paths"):
            self.report.summary.append(f"Not data, and so not read: {', '.join(ignored_paths[:5])}")
        if config.columns.label == "last" and "last" not in snapshot.df.columns:
            self.config = replace(config, columns=replace(config.columns, label=snapshot.df.columns[-1]))
        # Samplers have no time_col, so they need it excluded.
        excluded = self.config.columns.exclude + list_absolute_time_cols(snapshot.df.schema, config.columns.time)
        self.config = replace(config, columns=replace(self.config.columns, exclude=list(dict.fromkeys(excluded))))
        return snapshot.df

    def report_roles(self, roles: ColumnRoleTable) -> None:
        self.report.details["column_roles"] = roles.to_dict()
        self.report.text.append(repr(roles))
        self.report.html.append(roles._repr_html_())

    def profile_source(self, df: DataFrame, model_params: ConfigDict) -> ProfiledTable:
        """Count the classes, and refuse a table on which no model could be fitted. `model_params` may name columns."""
        params = build_column_params(self.config.get_model_params() | parse_none_values(model_params))
        table = profile_table(df, params)
        table.profile.require_classes(params.label_col)
        table.require_features()
        return table

    def open_publisher(self, *, escapes_formulas: bool = False) -> Publisher:
        config, exit_stack = self.config, None if self.config.dry_run else self.exit_stack
        publisher = Publisher(self.spark, config.output, config.slice, self.input_paths, exit_stack, escapes_formulas)
        self._add_output_location(publisher)
        if not config.report.dir and not self._get_report_parent(publisher):
            self.validate_report_directory(DEFAULT_REPORT_DIRECTORY, "default report directory (see --report-dir)", [])
        return publisher

    def publish_result(self, publisher: Publisher, df: DataFrame, counts: RowCounts) -> None:
        self.report.details["row_counts"] = vars(counts)  # filled in as the rows are counted, also if that fails
        with self.report.time_phase(self.spark, "write"):
            publisher.publish_result(df, counts)
        self.report.details["rows_written"] = counts.published
        self.report.summary.append(f"Wrote {counts.published:,} rows to {self.config.output}")
        self.set_report_parent(self._get_report_parent(publisher))

    def set_report_parent(self, path: str | None) -> None:
        """Keep the report inside the output at `path`, unless the user chose a directory."""
        default = f"{path.rstrip('/')}/{REPORT_SUBDIRECTORY}" if path else DEFAULT_REPORT_DIRECTORY
        self.report.directory = self.report.directory or default

    def _get_report_parent(self, publisher: Publisher) -> str | None:
        return None if publisher.format in TABLE_FORMATS else self.config.output.path
