"""Write a plan out for people and for programs."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pipe_adapter.planning.units import format_count, format_size, unit_for

if TYPE_CHECKING:
    from pipe_adapter.planning.result import Plan, StagePlan

JSON_VERSION = 1
KINDS = ("parameters", "gradients", "optimizer", "activations", "temporaries")
_HEADINGS = ("weights", "grads", "optim", "saved", "temp")


def describe(plan: "Plan") -> str:
    unit, size = unit_for(max(stage.memory.peak for stage in plan.stages))
    rows = [["stage", "layers", "redo", "params", *_HEADINGS, "peak", "limit", "work"]]
    for index, (stage, share) in enumerate(zip(plan.stages, work_shares(plan), strict=True)):
        amounts = [getattr(stage.memory, kind) for kind in (*KINDS, "peak")]
        rows.append(
            [
                str(index),
                layer_span(stage),
                str(len(stage.checkpoint)),
                format_count(stage.parameter_count),
                *(f"{amount / size:.2f}" for amount in amounts),
                "-" if stage.limit is None else f"{stage.limit / size:.2f}",
                f"{share:.0%}",
            ]
        )
    call = "pipe.train_step" if plan.schedule == "1f1b" else "pipe(x)"
    step = f"Predicted step: {plan.step:.3g} s. " if plan.measured else ""
    basis = "measured times" if plan.measured else "FLOPs"
    return "\n".join(
        [
            f"{len(plan.stages)} stage(s), {plan.chunks} micro-batch(es), {plan.schedule} ({call})."
            f" Memory is in {unit}; redo counts recomputed layers.",
            "",
            *_aligned(rows),
            "",
            *_overflows(plan),
            f"{step}Predicted idle share: {plan.idle:.0%}, from {basis}.",
            pipe_line(plan),
        ]
    )


def pipe_line(plan: "Plan") -> str:
    batch_dim = f", batch_dim={plan.batch_dim}" if plan.batch_dim else ""
    return (
        f"Pipe(module, balance={plan.balance}, chunks={plan.chunks}, "
        f"checkpoint={plan.checkpoint}{batch_dim})"
    )


def verdict(ours: "Plan", theirs: "Plan") -> str:
    """One sentence on how the user's own split does beside ours."""
    if not all(stage.fits for stage in theirs.stages):
        return f"Your balance {theirs.balance} does not fit; {ours.balance} does."
    if theirs.step <= ours.step:
        return f"Your balance {theirs.balance} is as fast as the planned one."
    return (
        f"Your balance {theirs.balance} takes {theirs.step / ours.step:.2f} times as long a step "
        f"as {ours.balance}."
    )


def as_json(ours: "Plan", theirs: "Plan | None") -> dict[str, Any]:
    """The stored format. Adding a key keeps the version; any other change needs a new one."""
    return {
        "version": JSON_VERSION,
        "time_unit": "seconds" if ours.measured else "flops",
        "plan": _split_as_json(ours),
        "yours": None if theirs is None else _split_as_json(theirs),
        "layers": [asdict(layer) for layer in ours.layers],
    }


def _split_as_json(plan: "Plan") -> dict[str, Any]:
    names = ("balance", "chunks", "checkpoint", "batch_dim", "schedule", "step", "idle")
    stages = [asdict(stage) | {"fits": stage.fits} for stage in plan.stages]
    return {name: getattr(plan, name) for name in names} | {"stages": stages}


def work_shares(plan: "Plan") -> list[float]:
    total = sum(stage.time for stage in plan.stages)
    return [stage.time / total for stage in plan.stages]


def layer_span(stage: "StagePlan") -> str:
    names = [name if name.isprintable() else repr(name) for name in stage.layers]
    return names[0] if len(names) == 1 else f"{names[0]}..{names[-1]}"


def _overflows(plan: "Plan") -> list[str]:
    return [
        f"Stage {index} is over its limit by {format_size(stage.memory.peak - stage.limit)}."
        for index, stage in enumerate(plan.stages)
        if stage.limit is not None and not stage.fits
    ]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if position == 1 else cell.rjust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
