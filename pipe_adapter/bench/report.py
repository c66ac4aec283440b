"""Results as text: a table for each case, and what changed since an earlier run."""

from collections.abc import Iterator, Sequence

from pipe_adapter.bench.results import Outcome, Results, Row
from pipe_adapter.bench.rivals import reference_for

MIB = 1 << 20
Cells = dict[str, str]


def _table(rows: Sequence[Cells]) -> str:
    """Line the cells up under their keys, and drop the columns that are empty."""
    keys = dict.fromkeys(key for row in rows for key in row)
    names = [key for key in keys if any(row.get(key) for row in rows)]
    lines = [names, *([row.get(name) or "-" for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(["", line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    )


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    value = seconds * scale
    return f"{value:.{2 if value < 10 else 1}f} {unit}"


def _number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _share(value: int, baseline: int) -> str:
    # Below a MiB, the ratio would be one of measuring errors.
    return f" ({value / baseline:.0%})" if baseline >= MIB else ""


def _memory_cells(row: Row, baseline: Row, pipelined: bool) -> Cells:
    if not row.memory:
        return {}
    columns = {"activations MiB": "activations", "peak MiB": "total", "idle MiB": "idle"}
    cells = {}
    for heading, name in columns.items() if pipelined else [("peak MiB", "total")]:
        value = getattr(row.memory, name)
        share = _share(value, getattr(baseline.memory, name, 0)) if name != "idle" else ""
        cells[heading] = f"{value / MIB:.1f}{share}"
    return cells


def _cells(outcome: Outcome, row: Row) -> Cells:
    figures, pipelined = outcome.figures(row), outcome.case.pipelined
    per_layer = figures["seconds_per_layer"]
    return {
        "rival": row.rival,
        "threads": str(row.threads),
        "median": _duration(row.median),
        "best": _duration(row.best),
        "spread": _number(figures["spread"], ".0%"),
        "samples/s" if pipelined else "masks/s": _number(figures["samples_per_second"], ",.1f"),
        "per layer": _duration(per_layer) if per_layer and pipelined else "",
        "speed-up": _number(figures["speedup"], ".2f") + "x",
        "by best": _number(figures["best_speedup"], ".2f") + "x",
        "of ideal": _number(figures["share_of_ideal"], ".1%"),
        **_memory_cells(row, outcome.baseline(), pipelined),
    }


def format_environment(results: Results) -> str:
    facts = "; ".join(f"{name} {value}" for name, value in results.environment.items())
    return f"{results.description}\n{facts}".lstrip("\n")


def format_outcome(outcome: Outcome) -> str:
    lines = [outcome.case.title()]
    if outcome.rows:
        lines.append(_table([_cells(outcome, row) for row in outcome.rows]))
        lines.append(f"  Ratios are against {outcome.baseline().rival}.{_agreement(outcome)}")
    lines += [f"  FAILED {rival}: {reason}" for rival, reason in outcome.failed.items()]
    return "\n".join(lines)


def _agreement(outcome: Outcome) -> str:
    differences = [row.difference for row in outcome.rows if row.difference is not None]
    if not differences:
        return ""
    reference = reference_for(outcome.case.model)
    return f" Largest relative difference from {reference}: {max(differences):.1g}."


def format_notes(results: Results) -> str:
    """What was left out, and what the check did not cover, each said once."""
    lines = []
    for outcome in results.outcomes:
        lines += outcome.notes
        for rival, reason in outcome.left_out.items():
            lines.append(f"Left out {rival.partition(':')[0]}: {reason}.")
    return "\n".join(dict.fromkeys(lines))


def format_comparison(old: Results, new: Results) -> str:
    lines = [f"Compared with the run of {old.created}"]
    for name in old.environment | new.environment:
        before, now = (run.environment.get(name, "absent") for run in (old, new))
        if before != now:
            lines.append(f"  {name}: {before} -> {now}")
    unmatched = list(old.outcomes)
    for outcome in new.outcomes:
        matches = [each for each in unmatched if each.case.work() == outcome.case.work()]
        if not matches:
            lines += ["", outcome.case.title(), "  Only in this run."]
            continue
        # Cases may do the same work with other rivals, as when only the checkpoint mode differs.
        earlier = max(matches, key=lambda each: len(_rivals(each) & _rivals(outcome)))
        unmatched.remove(earlier)
        lines += ["", outcome.case.title(), _table(list(_changes(earlier, outcome)))]
    for outcome in unmatched:
        lines += ["", outcome.case.title(), "  Only in the old run."]
    return "\n".join(lines)


def _rivals(outcome: Outcome) -> set[str]:
    return {row.rival for row in outcome.rows}


def _changes(old: Outcome, new: Outcome) -> Iterator[Cells]:
    before = {row.rival: row for row in old.rows}
    for row in new.rows:
        if row.rival not in before:
            yield {"rival": row.rival, "verdict": "only in this run"}
            continue
        was, baseline = before[row.rival], new.baseline()
        cells = {
            "rival": row.rival,
            "verdict": _verdict(was, row),
            "median": f"{_duration(was.median)} -> {_duration(row.median)}",
            "change": f"{row.median / was.median - 1:+.0%}",
        }
        if baseline.rival in before:
            speedups = before[baseline.rival].median / was.median, baseline.median / row.median
            cells["speed-up"] = "{:.2f}x -> {:.2f}x".format(*speedups)
        if was.memory and row.memory:
            for heading, name in ("activations MiB", "activations"), ("peak MiB", "total"):
                sizes = (getattr(each.memory, name) / MIB for each in (was, row))
                cells[heading] = "{:.1f} -> {:.1f}".format(*sizes)
        yield cells
    for rival in sorted(_rivals(old) - _rivals(new)):
        yield {"rival": rival, "verdict": "only in the old run"}
    if not old.rows and not new.rows:
        yield {"rival": "none", "verdict": "nothing was timed"}


def _verdict(old: Row, new: Row) -> str:
    """A change counts only if the middle halves of the two runs' rounds do not overlap."""
    if old.spread is None or new.spread is None:
        return "too few rounds"
    if new.quartiles[0] > old.quartiles[1]:
        return "slower"
    return "faster" if new.quartiles[1] < old.quartiles[0] else "within spread"
