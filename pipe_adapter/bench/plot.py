"""Draw speed and memory against ``chunks``."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipe_adapter._utils.files import replacing
from pipe_adapter.bench.case import Case
from pipe_adapter.bench.documents import BadInput, unknown
from pipe_adapter.bench.report import MIB
from pipe_adapter.bench.results import Outcome, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: Path, cases: Sequence[Case]) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    if path.suffix.lower() not in SUFFIXES:
        raise unknown("suffix for --plot", path.suffix, SUFFIXES)
    if not any(case.pipelined for case in cases):
        raise BadInput("--plot draws against chunks, and the mask has none.\nLeave --plot out.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise BadInput(
            "--plot needs matplotlib.\nInstall it with: pip install matplotlib"
        ) from None


def save_plot(results: Results, path: Path) -> None:
    with replacing(path) as draft:
        draw(results).savefig(draft, format=path.suffix[1:].lower(), dpi=130)


def draw(results: Results) -> "Figure":
    """One row of panels for each set of cases that differ only in their chunks."""
    from matplotlib.figure import Figure

    sweeps: dict[str, list[Outcome]] = {}
    for outcome in sorted(results.outcomes, key=lambda outcome: outcome.case.chunks):
        if outcome.case.pipelined:
            sweeps.setdefault(repr(replace(outcome.case, chunks=1)), []).append(outcome)

    figure = Figure(figsize=(11, 4.2 * len(sweeps)), layout="constrained")
    parts = figure.subfigures(len(sweeps), squeeze=False)
    for part, sweep in zip(parts.flat, sweeps.values(), strict=True):
        _draw_sweep(part, sweep, results.environment)
    return figure


def _draw_sweep(part: "SubFigure", sweep: list[Outcome], environment: dict[str, str]) -> None:
    rivals = list(dict.fromkeys(row.rival for outcome in sweep for row in outcome.rows))
    has_memory = any(row.memory for outcome in sweep for row in outcome.rows)
    panels = part.subplots(1, 1 + has_memory, squeeze=False)[0]
    batch = sweep[0].case.batch

    for index, rival in enumerate(rivals):
        rows = {o.case.chunks: row for o in sweep for row in o.rows if row.rival == rival}
        line = "--" if rival.startswith("plain") else "-"
        style = {"color": f"C{index}", "marker": "os^vDPX*"[index % 8], "linestyle": line}
        panels[0].plot(list(rows), [batch / r.median for r in rows.values()], label=rival, **style)
        high, low = ([batch / r.quartiles[side] for r in rows.values()] for side in (0, 1))
        panels[0].fill_between(list(rows), low, high, color=f"C{index}", alpha=0.15, linewidth=0)
        if peaks := {chunks: r.memory.total / MIB for chunks, r in rows.items() if r.memory}:
            panels[1].plot(list(peaks), list(peaks.values()), **style)

    chunks = [outcome.case.chunks for outcome in sweep]
    for panel, label in zip(panels, ("samples a second", "peak memory (MiB)"), strict=False):
        panel.set_xscale("log")
        panel.minorticks_off()
        panel.set_xticks(chunks, labels=[str(each) for each in chunks])
        panel.set(xlabel="chunks", ylabel=label, ylim=(0, None))
        panel.grid(alpha=0.3)
    if rivals:
        lines, labels = panels[0].get_legend_handles_labels()
        panels[-1].legend(lines, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    title = textwrap.fill(sweep[0].case.title(chunks=False), 130)
    machine = "torch {torch}; {cores} cores of {cpu}; GPUs: {gpus}".format_map(environment)
    part.suptitle(f"{title}\n{machine}", fontsize=10, parse_math=False)
