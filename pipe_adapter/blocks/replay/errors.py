"""How replay says that it would get a model wrong."""

from typing import NoReturn


def refusal(cause: str, fix: str) -> RuntimeError:
    return RuntimeError(
        f"{cause}\n{fix}, or use pipe_adapter.apply_pipeline, which runs the model in one process."
    )


def refuse_gradient(*_: object) -> NoReturn:
    raise refusal(
        "The forward takes a gradient itself, and no rank has the whole graph for that.",
        "Take the gradient outside the model",
    )
