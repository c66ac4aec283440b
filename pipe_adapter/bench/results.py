"""What a run found, and the JSON file that keeps it."""

import json
import statistics
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from pipe_adapter import schedules
from pipe_adapter._utils.files import replacing
from pipe_adapter.bench.case import MASK, Case
from pipe_adapter.bench.documents import BadInput, read_document
from pipe_adapter.bench.labels import find_rival, full_label
from pipe_adapter.bench.memory import MemoryUse
from pipe_adapter.bench.options import OPTIONS, amount, count, list_of, read_options, text
from pipe_adapter.bench.workloads import WORKLOADS

FORMAT = "pipe-adapter bench results"
VERSION = 1


@dataclass
class Row:
    """One rival in one case."""

    rival: str  # Its full label: "fairscale:never".
    threads: int
    seconds: list[float]  # Of one step, in each round.
    difference: float | None  # From the reference; None if it cannot be compared.
    memory: MemoryUse | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def best(self) -> float:
        return min(self.seconds)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.seconds) == 1:
            return self.median, self.median
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        return low, high

    @property
    def spread(self) -> float | None:
        """The width of the middle half of the rounds, as a share of the median."""
        low, high = self.quartiles
        return (high - low) / self.median if len(self.seconds) > 1 else None


@dataclass
class Outcome:
    """One case. ``left_out`` and ``failed`` give the reason for each such rival."""

    case: Case
    rows: list[Row] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def baseline(self) -> Row:
        """The rival that was asked for if it ran, else fairscale, else the plain model."""
        case = self.case
        asked = case.baseline and full_label(case, case.baseline)
        usual = ("fairscale", "plain") if case.pipelined else ("torch",)
        return max(
            self.rows,
            key=lambda row: (row.rival == asked, *(row.rival.startswith(name) for name in usual)),
        )

    def ideal_seconds(self, row: Row) -> float | None:
        """The rival's step if only its layers took time, where their time is known."""
        rival, case = find_rival(self.case, row.rival)
        workload = WORKLOADS.get(case.model)
        if not workload or not workload.layer_ms or rival.whole_batch:
            return None
        balance, places = case.stages()
        layer, count = workload.layer_ms(case.sizes), case.microbatches
        times = [schedules.StageTimes(*(size * ms / 1000 for ms in layer)) for size in balance]
        name = case.schedule if "schedule" in rival.takes else "gpipe"
        order = (
            schedules.training(name, tuple(places), count)
            if case.backward
            else schedules.forward_only(len(places), count)
        )
        return schedules.simulate(order, places, times).step

    def figures(self, row: Row) -> dict[str, float | None]:
        """Everything that follows from the row's samples."""
        case, ideal = self.case, self.ideal_seconds(row)
        whole = find_rival(case, row.rival)[0].whole_batch
        calls = sum(case.balance) * (1 if whole else case.microbatches)
        return {
            "median_seconds": row.median,
            "best_seconds": row.best,
            "spread": row.spread,
            "samples_per_second": case.batch / row.median,
            "seconds_per_layer": row.median / calls,
            "speedup": self.baseline().median / row.median,
            "best_speedup": self.baseline().best / row.best,
            "share_of_ideal": ideal / row.median if ideal else None,
        }


@dataclass
class Results:
    description: str
    created: str
    environment: dict[str, str]
    outcomes: list[Outcome] = field(default_factory=list)


def write_results(results: Results, path: Path) -> None:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "description": results.description,
        "created": results.created,
        "environment": results.environment,
        "cases": [
            {
                "settings": outcome.case.settings(),
                "baseline": outcome.baseline().rival if outcome.rows else None,
                "rows": [asdict(row) | outcome.figures(row) for row in outcome.rows],
                "left_out": outcome.left_out,
                "failed": outcome.failed,
                "notes": outcome.notes,
            }
            for outcome in results.outcomes
        ],
    }
    with replacing(path) as draft:
        draft.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def read_results(path: Path) -> Results:
    """Read what a comparison needs. Keys that a later release has added are passed over."""
    document = read_document(path, VERSION)
    if document.get("format") != FORMAT:
        raise BadInput(f"{path} holds no benchmark results.\nGive a file that --output wrote.")
    if not document.get("cases"):
        raise BadInput(f"{path} is damaged: it has no cases.")
    try:
        return Results(
            text(document["description"], "description"),
            text(document["created"], "created"),
            {key: text(value, key) for key, value in document["environment"].items()},
            [
                Outcome(_case(each["settings"]), [_row(row) for row in each["rows"]])
                for each in document["cases"]
            ],
        )
    except KeyError as error:
        raise BadInput(f"{path} is damaged: the key {error} is missing.") from None
    except (AttributeError, BadInput, TypeError) as error:
        raise BadInput(f"{path} is damaged: {error}") from None


def _case(stored: dict[str, Any]) -> Case:
    values = read_options({key: value for key, value in stored.items() if key in OPTIONS})
    # Earlier files have no schedule and no rng.
    implied = {key: OPTIONS[key].default for key in ("baseline", "schedule", "rng")}
    if values["model"] == MASK:
        implied |= {key: OPTIONS[key].default for key in ("checkpoint", "backward")}
        implied |= {"batch": 1, "balance": [1], "chunks": [1]}
    values = implied | values
    values["chunks"] = values["chunks"][0]
    return Case(**{each.name: values[each.name] for each in fields(Case)})


def _row(stored: dict[str, Any]) -> Row:
    seconds = list_of(amount)(stored["seconds"], "seconds")
    if min(seconds) == 0:
        raise BadInput("seconds holds a 0.")
    memory, difference = stored["memory"], stored["difference"]
    return Row(
        text(stored["rival"], "rival"),
        count(stored["threads"], "threads"),
        seconds,
        None if difference is None else amount(difference, "difference"),
        MemoryUse(*(int(amount(memory[f.name], f.name)) for f in fields(MemoryUse)))
        if memory
        else None,
    )
