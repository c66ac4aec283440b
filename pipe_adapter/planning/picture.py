"""Draw plans: each device's memory against its limit, and its share of the work."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pipe_adapter.planning.result import KINDS, Plan, device_rows
from pipe_adapter.planning.units import unit_for

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
_COLOURS = ("#0072B2", "#56B4E9", "#009E73", "#E69F00", "#BBBBBB")
_LIMIT_COLOUR = "#D55E00"
_NAME_WIDTH = 28


def draw(plans: Mapping[str, Plan]) -> Figure:
    """One row of two charts for each plan, under its title and on the same scales."""
    stages = [row.stage for plan in plans.values() for row in device_rows(plan)]
    unit = unit_for(max(stage.memory.peak for stage in stages))
    figure = Figure(figsize=(10, 0.6 + 1.1 * len(plans) + 0.36 * len(stages)), layout="constrained")
    rows = figure.subplots(len(plans), 2, squeeze=False, sharex="col", width_ratios=[3, 1])
    shortest = min(plan.step for plan in plans.values())
    for (memory, work), (title, plan) in zip(rows, plans.items(), strict=True):
        _draw_memory(memory, plan, unit[1])
        _draw_work(work, plan)
        slower = f", step {plan.step / shortest:.2f} times as long" * (plan.step > shortest)
        heading = f"{title}: {plan.chunks} micro-batches, {plan.idle:.0%} idle{slower}"
        memory.set_title(heading, loc="left", fontweight="bold")
        for axes in (memory, work):
            axes.set_ylim(max(plan.devices) + 0.6, -0.6)
            axes.spines[["top", "right"]].set_visible(False)
    rows[-1][0].set_xlabel(f"Predicted memory ({unit[0]})")
    rows[-1][1].set_xlabel("Share of the work")
    handles, labels = rows[0][0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    return figure


def _draw_memory(axes: Any, plan: Plan, unit: int) -> None:
    rows = device_rows(plan)
    stages, places = [row.stage for row in rows], range(len(rows))
    left = [0.0] * len(places)
    for kind, colour in zip(KINDS, _COLOURS, strict=True):
        widths = [getattr(stage.memory, kind) / unit for stage in stages]
        axes.barh(places, widths, 0.7, left, color=colour, label=kind)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    peaks = [stage.memory.peak / unit for stage in stages]
    axes.plot(peaks, places, "kD", markersize=5, label="peak")
    if limits := [stage.limit / unit for stage in stages if stage.limit is not None]:
        ends = [place - 0.5 for place in places], [place + 0.5 for place in places]
        axes.vlines(limits, *ends, color=_LIMIT_COLOUR, linewidth=2, label="limit")
    labels = [
        f"{index}: {_shortened(row.layers)}"
        + f" ({row.recomputed} recomputed)" * bool(row.recomputed)
        for index, row in enumerate(rows)
    ]
    axes.set_yticks(places, labels, parse_math=False)  # A layer's name is text, even with a "$".
    axes.set_ylabel("Device: layers")


def _draw_work(axes: Any, plan: Plan) -> None:
    shares = [row.work for row in device_rows(plan)]
    bars = axes.barh(range(len(shares)), shares, 0.7, color="#555555")
    axes.bar_label(bars, [f"{share:.0%}" for share in shares], padding=3)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.margins(x=0.25)
    axes.set_yticks([])


def _shortened(text: str) -> str:
    half = _NAME_WIDTH // 2
    return text if len(text) <= _NAME_WIDTH else f"{text[:half]}…{text[-half:]}"
