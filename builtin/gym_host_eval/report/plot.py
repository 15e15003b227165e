"""Draws a report as horizontal bars, grouped by benchmark, with matplotlib."""

from pathlib import Path
from typing import Any

from gym_host.cli.terminal import escape_unprintable, truncate_text
from gym_host.errors import ConfigurationError
from gym_host_eval.report.data import Report, index_results, is_partial
from gym_host_eval.rollouts.writer import wrap_write_errors

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp", ".eps")
_COLORS = ("#56B4E9", "#E69F00", "#009E73", "#CC79A7", "#0072B2", "#D55E00", "#F0E442", "#999999")
"""Okabe and Ito's palette, which readers with a color vision deficiency can distinguish."""
_HATCHES = ("", "//", "..", "xx")
_INCHES_PER_BAR = 0.24
_MAX_HEIGHT_INCHES = 100
_MAX_LABEL_LENGTH = 50
_FLOOR_STYLE: dict[str, Any] = {"marker": "D", "markersize": 4.5, "color": "black", "markerfacecolor": "white"}


def check_plot_path(path: Path) -> None:
    """Raises `ConfigurationError` if matplotlib is missing, or the suffix of `path` is not a supported format."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigurationError(f"the name of --plot {path} must end in one of {', '.join(_SUFFIXES)}.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ConfigurationError("--plot needs matplotlib; run `pip install 'gym-host[plot]'`.") from None


def write_plot(report: Report, path: Path) -> None:
    import matplotlib

    # A name may contain `$`, which must not start a formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = _draw_figure(report)
        with wrap_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=150, bbox_inches="tight")


def _draw_figure(report: Report) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    models, results = report["models"], index_results(report)
    groups = [(name, [results.get((model, name)) for model in models]) for name in report["benchmarks"]]
    if len(groups) > 1:
        groups.append(("Mean", report["means"]))
    stride = len(models) + 0.8
    figure = Figure(figsize=(7, min(1 + _INCHES_PER_BAR * stride * len(groups), _MAX_HEIGHT_INCHES)))
    axes = figure.subplots()
    styles: list[dict[str, Any]] = [
        {"facecolor": _COLORS[index % len(_COLORS)], "hatch": _HATCHES[index // len(_COLORS) % len(_HATCHES)]}
        for index in range(len(models))
    ]
    has_floor = False
    for group_index, (_, group) in enumerate(groups):
        for model_index, result in enumerate(group):
            has_floor |= _draw_bar(axes, group_index * stride + model_index, result, styles[model_index])
    centers = [index * stride + (len(models) - 1) / 2 for index in range(len(groups))]
    axes.set_yticks(centers, [_format_label(name) for name, _ in groups])
    if len(groups) > 1:
        axes.axhline(centers[-1] - stride / 2, color="0.6", linewidth=0.8)
    axes.set_ylim(centers[-1] + stride / 2, centers[0] - stride / 2)
    low, high = axes.get_xlim()
    axes.set_xlim(min(low, 0), max(high, 1))
    axes.set_xlabel("Mean reward, with its 95% interval")
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    handles: list[Any] = [Patch(**style) for style in styles]
    labels = [*map(_format_label, models)]
    if has_floor:
        handles.append(Line2D([], [], linestyle="", **_FLOOR_STYLE))
        labels.append("floor")
    column_count = min(len(labels), max(1, 80 // (max(map(len, labels)) + 6)))
    axes.legend(handles, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=column_count, frameon=False)
    return figure


def _draw_bar(axes: Any, position: float, result: dict[str, Any] | None, style: dict[str, Any]) -> bool:
    """Draw one result, with its value in the right margin. Return whether it has a floor marker."""
    value, floor = (result["mean_reward"], result["mean_reward_floor"]) if result else (None, None)
    text = "n/a" if value is None else f"{value:.3f}"
    if result and is_partial(result):
        text += " (partial)"
    axes.text(1.01, position, text, transform=axes.get_yaxis_transform(), va="center", fontsize="small")
    if result and value is not None:
        axes.barh(position, value, height=0.9, **style)
        if result["reward_interval"]:
            axes.plot(result["reward_interval"], [position] * 2, color="black", linewidth=1, marker="|")
    if has_floor := floor not in (None, value):
        axes.plot(floor, position, clip_on=False, zorder=3, **_FLOOR_STYLE)
    return has_floor


def _format_label(name: str) -> str:
    return escape_unprintable(truncate_text(name, _MAX_LABEL_LENGTH))
