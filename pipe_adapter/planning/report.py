"""Compare two plans in words, and write plans out for programs."""

from dataclasses import asdict
from typing import Any

from pipe_adapter.planning.result import Plan

JSON_VERSION = 1
_FIELDS = (
    *("balance", "chunks", "checkpoint", "batch_dim", "schedule", "step", "idle", "stages"),
    *("devices", "device_map", "workspaces", "offload", "host_memory", "pinned_memory"),
)


def verdict(ours: Plan, theirs: Plan) -> str:
    """One sentence on how the user's own split does beside ours."""
    if not theirs.fits:
        return f"Your balance {theirs.balance} does not fit; {ours.balance} does."
    if theirs.step <= ours.step:
        faster = "as fast as" if theirs.step == ours.step else "faster than"
        return f"Your balance {theirs.balance} is {faster} the planned one."
    return (
        f"Your balance {theirs.balance} takes {theirs.step / ours.step:.2f} times as long a step "
        f"as {ours.balance}."
    )


def as_json(ours: Plan, theirs: Plan | None) -> dict[str, Any]:
    """The stored format. Adding a key keeps the version; any other change needs a new one."""
    return {
        "version": JSON_VERSION,
        "time_unit": "seconds" if ours.measured else "flops",
        "plan": _split_as_json(ours),
        "yours": None if theirs is None else _split_as_json(theirs),
        "layers": [asdict(layer) for layer in ours.layers],
        "alternatives": list(map(_split_as_json, ours.alternatives)),
        "best": ours.best.schedule,
        "dtypes": list(ours.dtypes),
    }


def _split_as_json(plan: Plan) -> dict[str, Any]:
    fields = {name: getattr(plan, name) for name in _FIELDS}
    return fields | {"stages": [asdict(stage) | {"fits": stage.fits} for stage in plan.stages]}
