"""Charts for reports. Each function returns HTML with an embedded PNG image, and needs the `plots` extra."""

import base64
import io
from collections.abc import Callable, Mapping
from html import escape
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd

from imbal_spark.arrays import Array

CurvesByModel = Mapping[str, Mapping[str, list[float]]]
MAX_DISTRIBUTIONS, MAX_LEVELS = 8, 6  # of `plot_distributions`
_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#555555")


def is_matplotlib_installed() -> bool:
    return find_spec("matplotlib") is not None


def _render_chart(title: str, draw: Callable[..., None], grid: tuple[int, int] = (1, 1), height: float = 3.8) -> str:
    """Call `draw` with one Axes for each cell of `grid`, which is (rows, columns). `height` is in inches."""
    if not is_matplotlib_installed():
        return f"<p>{escape(title)}: install imbal-spark[plots] to see this chart.</p>"
    import matplotlib
    from matplotlib.figure import Figure

    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
    style |= {"axes.prop_cycle": matplotlib.cycler(color=_COLORS), "legend.frameon": False}  # type: ignore[attr-defined]
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure, image = Figure((9, height), layout="constrained"), io.BytesIO()
        draw(*figure.subplots(*grid, squeeze=False).ravel())
        figure.savefig(image, format="png", dpi=110)
    data_url = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<h3>{escape(title)}</h3><img alt="{escape(title)}" style="max-width:100%" src="{data_url}">'


def _truncate_label(label: Any) -> str:
    return str(label) if len(str(label)) <= 32 else f"{str(label)[:31]}…"


def plot_class_counts(before: dict[Any, int], after: dict[Any, int]) -> str:
    """Plot the row counts of the 25 largest classes, `before` and `after` resampling."""
    labels = sorted(before, key=before.__getitem__, reverse=True)[:25]

    def draw_bars(axes: Any) -> None:
        ticks = np.arange(len(labels))
        for offset, name, counts in ((-0.2, "before", before), (0.2, "after", after)):
            bars = axes.barh(ticks + offset, [counts.get(label, 0) for label in labels], 0.38, label=name)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(yticks=ticks, yticklabels=list(map(_truncate_label, labels)), xticks=[], ylabel="class", xlabel="rows")
        axes.margins(x=0.1)
        axes.invert_yaxis()
        axes.figure.legend(loc="outside right upper")

    return _render_chart("Class counts", draw_bars, height=1 + 0.45 * len(labels))


def plot_projection(points_by_group: dict[str, Array]) -> str:
    """Draw a scatter plot of up to four groups, each a [row, 2] array of principal components."""

    def draw_points(axes: Any) -> None:
        for (name, xy), color in zip(points_by_group.items(), ("#BBBBBB", "#E69F00", "#0072B2", "#B2182B")):
            crosses, dots = {"marker": "x", "s": 28, "linewidths": 1.3}, {"s": 9, "alpha": 0.6, "linewidths": 0}
            if len(xy):
                axes.scatter(*xy.T, c=color, label=name, **(crosses if name == "removed" and len(xy) < 500 else dots))
        axes.set(xticks=[], yticks=[], xlabel="first principal component", ylabel="second")
        axes.figure.legend(loc="outside right upper", markerscale=1.6)

    return _render_chart("A sample of rows, in two dimensions", draw_points, height=4.6)


def plot_distributions(real: pd.DataFrame, synthetic: pd.DataFrame) -> str:
    """Plot histograms of up to eight nonconstant columns of `real` and `synthetic`. Return "" if there are none."""
    names = [name for name in real.columns if real[name].nunique() > 1 and synthetic[name].notna().any()][
        :MAX_DISTRIBUTIONS
    ]

    def draw_histograms(*panels: Any) -> None:
        for axes, name in zip(panels, names):
            groups = {"real": real[name].dropna(), "synthetic": synthetic[name].dropna()}
            if real[name].dtype == object:
                levels = groups["real"].value_counts().index[:MAX_LEVELS]
                for offset, (group, values) in zip((-0.2, 0.2), groups.items()):
                    fractions = values.value_counts(normalize=True).reindex(levels, fill_value=0)
                    axes.bar(np.arange(len(levels)) + offset, fractions, 0.4, label=group)
                tick_labels = [_truncate_label(level)[:12] for level in levels]
                axes.set_xticks(range(len(levels)), tick_labels, rotation=45, ha="right")
            else:
                edges = np.histogram_bin_edges(groups["real"].clip(*groups["real"].quantile([0.01, 0.99])), 20)
                for group, values in groups.items():
                    axes.stairs(np.histogram(values, edges)[0] / len(values), edges, label=group, linewidth=1.5)
            axes.set(title=_truncate_label(name), yticks=[])
        for axes in panels[len(names) :]:
            axes.remove()
        panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)

    title, row_count = "Real against synthetic rows of the rarest class", (len(names) + 3) // 4
    return _render_chart(title, draw_histograms, (row_count, 4), 0.4 + 2 * row_count) if names else ""


def plot_drift(title: str, histograms: Mapping[str, pd.DataFrame], *, is_logarithmic: bool = False) -> str:
    """Plot tables of a bin label, a `fraction` and a `training_fraction`. Return "" if there are none."""

    def draw_bars(*panels: Any) -> None:
        for axes, (name, table) in zip(panels, histograms.items()):
            ticks = np.arange(len(table))
            for offset, label, column in ((-0.2, "training", "training_fraction"), (0.2, "this table", "fraction")):
                axes.bar(ticks + offset, table[column], 0.4, label=label, log=is_logarithmic)
            axes.yaxis.set_major_formatter("{x:g}")  # the default of a logarithmic axis is math text, which is off
            axes.yaxis.set_minor_formatter("")
            tick_labels = [_truncate_label(label)[:14] for label in table.iloc[:, 0]]
            axes.set_xticks(ticks, tick_labels, rotation=45, ha="right", rotation_mode="anchor", fontsize=7)
            axes.set(title=_truncate_label(name) if len(panels) > 1 else "", ylabel="fraction of rows")
        for axes in panels[len(histograms) :]:
            axes.remove()
        panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)

    grid = (len(histograms) + 1) // 2, min(2, len(histograms))
    return _render_chart(title, draw_bars, grid, 0.5 + 2.3 * grid[0]) if histograms else ""


def plot_curves(curves_by_model: CurvesByModel) -> str:
    """Plot the precision-recall curve and the calibration curve of each model, from its `Metrics.curves`."""

    def draw_curves(left: Any, right: Any) -> None:
        for name, curves in curves_by_model.items():
            left.step(curves["recall"], curves["precision"], where="pre", label=_truncate_label(name))
            right.plot(curves["predicted"], curves["observed"], marker="o", markersize=3)
        left.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
        right.axline((0, 0), slope=1, color="#BBBBBB", linestyle=":", zorder=0)
        right.set(xlabel="predicted probability", ylabel="observed fraction")
        left.figure.legend(loc="outside upper left", ncols=3)

    return _render_chart("Precision, recall and calibration", draw_curves, (1, 2))


def plot_bars(title: str, values: pd.Series, errors: pd.Series | None = None, highlighted: str | None = None) -> str:
    """Plot `values` as horizontal bars with error bars of `errors`. The bar named `highlighted` has another color."""

    def draw_bars(axes: Any) -> None:
        colors = [_COLORS[name == highlighted] for name in values.index]
        bars = axes.barh(range(len(values)), values, xerr=errors, color=colors, ecolor="#333333")
        axes.bar_label(bars, fmt="%.3f", padding=3)
        axes.set(yticks=range(len(values)), yticklabels=list(map(_truncate_label, values.index)))
        axes.margins(x=0.08, y=0.02)
        axes.invert_yaxis()

    return _render_chart(title, draw_bars, height=0.7 + 0.26 * len(values))
