"""Accounting for every row of a run: read - removed + synthetic = staged = published."""

from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.slices import Slice


class RowCountError(RuntimeError):
    """Rows were lost or gained between two stages of a run. The input and the config are not at fault."""


@dataclass
class RowCounts:
    """The field names are report keys. `staged` and `published` are None until they have been counted."""

    read: int
    removed: int = 0
    synthetic: int = 0
    staged: int | None = None
    published: int | None = None

    @property
    def expected(self) -> int:
        return self.read - self.removed + self.synthetic

    def require_rows(self, target: object) -> None:
        if not self.expected:
            raise ImbalSparkError(f"The result has no rows, so {target} is left as it is. Check the slice.")

    def verify_staged(self, staged: DataFrame, table_slice: Slice) -> None:
        counts = F.count(F.lit(1)), F.count_if(table_slice.build_complement(staged.schema))
        self.staged, outside_count = staged.select(*counts).collect()[0]
        if outside_count:
            raise ImbalSparkError(
                f"{outside_count:,} rows of the result lie outside the slice ({table_slice}). Leave the slice's "
                "columns out of the features."
            )
        origin = f"{self.read:,} read - {self.removed:,} removed + {self.synthetic:,} synthetic"
        require_equal_counts(f"staged ({origin})", self.staged or 0, self.expected)

    def verify_published(self, published_count: int) -> None:
        require_equal_counts("published", published_count, self.expected)
        self.published = published_count


def require_equal_counts(stage: str, actual: int, expected: int) -> None:
    if actual != expected:
        raise RowCountError(
            f"Expected {expected:,} rows {stage}, but counted {actual:,}, so the target keeps its previous rows. "
            "Check that nothing else changed the source or the target during the run, and run the job again."
        )
