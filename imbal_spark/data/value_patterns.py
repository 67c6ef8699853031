"""Recognizes text, codes and entities in a ValueSample, and selects the features to derive from text and times."""

from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from imbal_spark.arrays import Array
from imbal_spark.data.value_sample import ValueSample
from imbal_spark.inference.derivation import SECONDS_PER_DAY, TextFeatures, TimeFeature, split_tokens

MAX_ENTITY_ROWS = 50  # per value; with more, a repeating id is a category unless the label shows otherwise
_MIN_ENTITY_COUNT = 50
_MIN_TEXT_VALUES, _MIN_TEXT_DISTINCT_FRACTION = 40, 0.25
_MIN_CODE_LEVELS, _MIN_CODE_ROWS = 8, 4
_MIN_PAIR_COUNT = 10
_MAX_VOCABULARY, _MIN_TOKEN_ROWS, _BUCKET_COUNT, _MIN_HASHED_FRACTION = 96, 5, 32, 0.02
_MAX_DIFFERENCED_TIMES = 5  # all pairs of these are subtracted; any further time is subtracted from the first only


def estimate_rows_per_value(sample: ValueSample, name: str) -> float:
    """Return the mean number of the table's rows that have the same value as a random row.

    It follows from the probability that two sampled rows are equal, so it does not depend on the sampling rate.
    """
    counts = sample.values[name][~sample.is_rare].value_counts().to_numpy(float)
    counts = counts[1:] if len(counts) > _MIN_ENTITY_COUNT else counts  # the mode may be a placeholder, such as 0
    common_count = int((~sample.is_rare).sum())
    return 1 + float(counts @ (counts - 1)) / max(1, counts.sum()) * (sample.common_size - 1) / max(1, common_count - 1)


def find_placeholder(values: pd.Series) -> str | None:
    """Return the identifier that is far more frequent than any other, as that of all guests is, or None."""
    counts = values.value_counts()
    return str(counts.index[0]) if counts.iloc[0] > 10 * counts.iloc[1] else None


def is_free_text(values: pd.Series) -> bool:
    """Many values are distinct, and most have a space or a letter outside ASCII, which an identifier has not."""
    text = pa.array(values.dropna(), pa.string())
    distinct = text.unique()
    if len(distinct) < max(_MIN_TEXT_VALUES, _MIN_TEXT_DISTINCT_FRACTION * len(text)):
        return False
    is_prose = pc.and_(
        pc.match_substring_regex(distinct, r"\S\s+\S|[^\x00-\x7f]"), pc.match_substring_regex(distinct, r"\pL")
    )
    return bool(is_prose.to_numpy(False).mean() >= 0.5)


def is_sparse_code(values: pd.Series) -> bool:
    """The integers repeat, and yet the gaps between them are wide and irregular. A rounded quantity has equal gaps."""
    levels, counts = np.unique(values.dropna().to_numpy(np.int64), return_counts=True)
    if len(levels) < _MIN_CODE_LEVELS or np.median(np.repeat(counts, counts)) < _MIN_CODE_ROWS:
        return False
    gaps, gap_counts = np.unique(np.diff(levels), return_counts=True)
    return bool(np.median(np.diff(levels)) >= 4 * np.gcd.reduce(gaps) and gap_counts.max() <= 0.3 * gap_counts.sum())


def is_skewed_count(values: pd.Series) -> bool:
    """Most rows have one of the lowest sixth of the values, as with a size. Identifiers repeat about equally."""
    counts = values.value_counts().sort_index().to_numpy()[1:]  # the lowest value may be a placeholder
    return bool(counts[: len(counts) // 6].sum() > counts.sum() / 2)


def has_many_values(values: pd.Series) -> bool:
    return values.nunique() >= _MIN_ENTITY_COUNT


def has_repeated_events(sample: ValueSample, name: str) -> bool:
    """Return whether rows of the rarest class with one value of `name` are so similar that a model would memorize them.

    Rows with adjacent values must not be similar. They are if `name` is a quantity.
    """
    values = sample.values[name]
    is_selected = sample.is_rare & values.notna().to_numpy()
    codes = pd.factorize(values[is_selected], sort=True)[0]
    order = np.argsort(codes, kind="stable")
    is_same = np.diff(codes[order]) == 0
    if min(is_same.sum(), (~is_same).sum()) < _MIN_PAIR_COUNT:
        return False
    shuffled = pd.DataFrame(sample.measurements[is_selected])
    differences = shuffled.iloc[order].diff().abs()[1:]
    within, adjacent, overall = (
        differences[is_same].median(),
        differences[~is_same].median(),
        shuffled.diff().abs().median(),
    )
    is_similar = ((within < adjacent / 2) & (adjacent > overall / 2))[overall > 0]
    return len(is_similar) > 0 and is_similar.sum() >= max(len(is_similar) / 2, min(2, len(is_similar)))


def has_one_class_per_value(sample: ValueSample, name: str) -> bool:
    """Return whether the values of the rarest class's rows repeat in that class, and almost never occur in another."""
    values = sample.values[name]
    rare, common = values[sample.is_rare].dropna(), values[~sample.is_rare].dropna()
    repeats = min(rare.duplicated().sum(), common.duplicated().sum()) >= _MIN_PAIR_COUNT
    return bool(repeats and common.duplicated().mean() > 0.5 and rare.isin(common).mean() < 0.05)


def determines_values(fine: pd.Series, coarse: pd.Series) -> bool:
    """Return whether rows with equal values of `fine` have equal values of `coarse`, as a card has one customer."""
    pairs = pd.DataFrame({"fine": fine, "coarse": coarse}).dropna()
    repeat_count = pairs.fine.duplicated().sum()
    return bool(repeat_count >= _MIN_PAIR_COUNT and pairs.duplicated().sum() >= 0.98 * repeat_count)


def fit_text_features(values: pd.Series) -> TextFeatures:
    """The vocabulary has the tokens of the most rows. Other words are hashed, unless there are almost none."""
    row_indices, tokens = split_tokens(pa.array(values, pa.string(), from_pandas=True))
    occurrences = pd.DataFrame({"row": row_indices, "token": tokens.dictionary_decode().to_numpy(False)}, dtype=object)
    counts = occurrences.drop_duplicates().token.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    # A frequent number is a code, such as an error number. Other numbers are references.
    is_word = np.array([token.isalpha() for token in counts.index], bool)
    frequent = counts[counts >= np.where(is_word, _MIN_TOKEN_ROWS, max(_MIN_TOKEN_ROWS, len(values) / 200))]
    vocabulary = list(frequent.index[:_MAX_VOCABULARY])
    other_count = counts[is_word & ~counts.index.isin(vocabulary)].sum()
    return TextFeatures(vocabulary, _BUCKET_COUNT * bool(other_count >= _MIN_HASHED_FRACTION * len(values)))


def fit_time_features(times: dict[str, Array], date_names: set[str]) -> tuple[list[TimeFeature], dict[str, str]]:
    """Return the features of `times` that vary, and for each date that only repeats a timestamp, that timestamp."""
    repeated = {}
    for date, timestamp in ((d, t) for d in times for t in times if d in date_names and t not in date_names):
        offsets = (times[timestamp] - times[date])[~np.isnan(times[date])]
        is_same_day = (
            len(offsets) and np.ptp(offsets) <= SECONDS_PER_DAY + 3600 and abs(offsets[0]) < 2 * SECONDS_PER_DAY
        )
        if is_same_day and _has_variation(times[date]):
            repeated[date] = timestamp
    names = [name for name in times if name not in repeated]
    candidates = [TimeFeature(kind, name) for name in names for kind in ("hour", "weekday")]
    load_times = {name for name in names if name not in date_names and _is_load_time(times[name])}
    pairs = [*combinations(names[:_MAX_DIFFERENCED_TIMES], 2), *((names[0], n) for n in names[_MAX_DIFFERENCED_TIMES:])]
    for first, second in pairs:
        is_reversed = np.sum(times[second] < times[first]) > np.sum(times[second] > times[first])
        source = first if np.isnan(times[first]).sum() > np.isnan(times[second]).sum() else second
        if not load_times & {first, second}:
            candidates.append(TimeFeature("days", *((second, first) if is_reversed else (first, second)), source))
    return [feature for feature in candidates if _has_variation(feature.compute_values(times))], repeated


def _is_load_time(seconds: Array) -> bool:
    """A load gives many rows one timestamp, which is not midnight. The difference from it is an absolute time."""
    distinct = np.unique(seconds[~np.isnan(seconds)])
    return len(distinct) <= max(1, len(seconds) / 1000) and bool((distinct % 1800).any())


def _has_variation(values: Array) -> bool:
    return len(pd.unique(values)) > 1
