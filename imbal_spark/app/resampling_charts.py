"""Charts of the effect of resampling, from the samples that the steps' searches have collected."""

import numpy as np
import pandas as pd

from imbal_spark.arrays import Array
from imbal_spark.neighbors.search import FeatureSpace
from imbal_spark.reporting import charts
from imbal_spark.sampling.step_sample import GrownClassRows, StepSample, find_last_grown_sample

_MAX_PLOTTED_ROWS, _MAX_PROJECTED_COLUMNS = 1500, 64


def plot_samples(samples: list[StepSample], grown_class: GrownClassRows | None) -> str:
    """Return the charts as HTML. `grown_class` has the rows of the last step that added any."""
    if not (samples and charts.is_matplotlib_installed()):
        return ""
    main = find_last_grown_sample(samples) or samples[0]
    real, space = main.real_rows, main.real_rows.space
    is_kept, removed = np.ones(len(real.keys), bool), []
    for step in samples:
        if step.flag_removed_rows and step.real_rows.space.has_features_of(space):
            is_removed = step.flag_removed_rows(step.real_rows)
            removed.append(step.real_rows.select_rows(is_removed, _MAX_PLOTTED_ROWS))
            is_kept &= ~np.isin(real.keys, step.real_rows.keys[is_removed])
    is_rarest = real.class_indices == space.table.counts.real_by_class.argmin()
    no_rows = real.select_rows(is_kept, 0)
    groups = {
        "other classes": real.select_rows(is_kept & ~is_rarest, _MAX_PLOTTED_ROWS),
        "synthetic": grown_class.synthetic if grown_class else no_rows,
        "rarest class": real.select_rows(is_kept & is_rarest, _MAX_PLOTTED_ROWS),
        "removed": pd.concat([no_rows, *removed]),
    }
    plotted = pd.concat({name: rows.iloc[:_MAX_PLOTTED_ROWS, :_MAX_PROJECTED_COLUMNS] for name, rows in groups.items()})
    points, group_names = _project_to_principal_components(plotted), plotted.index.get_level_values(0)
    html = charts.plot_projection({name: points[group_names == name] for name in groups})
    return html + (charts.plot_distributions(*_select_plotted_columns(space, grown_class)) if grown_class else "")


def _select_plotted_columns(space: FeatureSpace, rows: GrownClassRows) -> list[pd.DataFrame]:
    """Return the first nonconstant columns of the real and the synthetic rows, with the names of frequent levels."""
    names = [name for name in rows.real if name not in space.table.roles.texts and rows.real[name].nunique() > 1]
    frames = [frame[names[: charts.MAX_DISTRIBUTIONS]].copy() for frame in (rows.real, rows.synthetic)]
    categories = frames[0].select_dtypes("int64")
    codes = {name: categories[name].value_counts().index[: charts.MAX_LEVELS].tolist() for name in categories}
    levels = space.look_up_levels(codes) if codes else {}
    for name in codes:
        level_by_code = {code: levels.get((name, code)) or "(empty)" for code in codes[name]}
        for frame in frames:
            frame[name] = frame[name].map(level_by_code).astype(object).where(frame[name].isin(codes[name]), "(other)")
    return frames


def _project_to_principal_components(frame: pd.DataFrame) -> Array:
    """Return the first two principal components of the standardized numbers and the one-hot frequent levels."""
    numbers = frame.select_dtypes(float)
    blocks = [((numbers - numbers.mean()) / numbers.std()).fillna(0).clip(-4, 4).to_numpy(), np.zeros((len(frame), 2))]
    for name in frame.select_dtypes("int64"):
        blocks += [(frame[name] == level).to_numpy(float)[:, None] for level in frame[name].value_counts().index[:8]]
    x = np.hstack(blocks)
    x -= x.mean(axis=0)
    return x @ np.linalg.eigh(x.T @ x)[1][:, :-3:-1]
