"""Reach a verdict on one call: try each way to cut its inputs, until one passes the check."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from pipe_adapter._utils.errors import add_note
from pipe_adapter.batch import microbatch
from pipe_adapter.batch.loss import LossOptions
from pipe_adapter.batch.microbatch import Batch, Guess, Split
from pipe_adapter.exact import sites
from pipe_adapter.exact.probe import Findings, Leaked, Probe
from pipe_adapter.exact.runs import Subject
from pipe_adapter.exact.sites import Coupled

V = TypeVar("V", bound="Verdict")

_OUT_OF_MEMORY = (
    "Raised in the first call's check, which runs up to three rows at once. Recompute more with "
    "checkpoint=; or verify the model on shorter rows, and then pass exact=False."
)


@dataclass(frozen=True)
class Verdict:
    findings: Findings | None = None
    """None if it must not be split."""
    guess: Guess = Guess.BATCH_DIM
    reason: str | None = None
    culprit: str | None = None
    """The name of the module at fault, if that is known."""
    is_certain: bool = True
    """False if it holds for this batch alone."""
    has_raised: bool = False
    """Whether the reason is an error of the model's, which a wrong guess may have caused."""

    def cut(self, batch: Batch, chunks: int) -> Split:
        """The micro-batches that this allows: the checked cut, the caller's own, or just one."""
        if self.findings is None or batch.is_pre_chunked:
            return batch.split(1)
        return batch.guessed(self.guess).split(chunks)


def judge(
    subject: Subject,
    batch: Batch,
    groups: list[list[int]] | None,
    options: LossOptions | None,
    *,
    most: Guess = Guess.ANY_DIM,
    on_settled: Callable[[], None] = lambda: None,
    on_interrupt: Callable[[Verdict], None] = lambda verdict: None,
    otherwise: str = "the model",
) -> Verdict:
    """Run the check. With ``options``, it is of a step, and includes the loss.

    Args:
        groups: The row numbers of two parts; None for a batch that the caller has cut.
        otherwise: What to call the culprit if it is no module.
    """
    inputs = as_leaves(batch.value)

    def judge_cut(cut: Batch | None) -> Verdict:
        probe = Probe(subject, inputs, options if groups else None)
        probe.on_settled = on_settled
        probe.on_interrupt = lambda fault, names: on_interrupt(_against(fault, names, otherwise))
        if cut is None:
            check = partial(probe.check_state, microbatch.split(inputs, 1, batch.batch_dim))
        else:
            check = partial(probe.check_rows, cut.take, groups)
        return verdict_of(check, probe, otherwise)

    return best_guess(batch, inputs, most, judge_cut) if groups else judge_cut(None)


def best_guess(batch: Batch, inputs: Any, most: Guess, judge_cut: Callable[[Batch], V]) -> V:
    """Judge each way to cut ``inputs``, which are like ``batch``, until one passes."""
    latest: Batch | None = None
    failures = []
    for guess in (guess for guess in Guess if guess <= most):
        cut = batch.like(inputs, guess)
        if latest is None or not cut.cuts_like(latest):
            latest, verdict = cut, judge_cut(cut)
            if verdict.findings is not None:
                return replace(verdict, guess=guess)
            failures.append(verdict)
    # A guess with which the model ran says more about it than one with which it raised.
    return min(failures, key=lambda failure: failure.has_raised)


def verdict_of(check: Callable[[], Findings], probe: Probe, otherwise: str) -> Verdict:
    """Run ``check``, a method of ``probe``. A culprit that is no module is called ``otherwise``."""
    try:
        return Verdict(check())
    except Leaked:
        raise
    except torch.cuda.OutOfMemoryError as error:  # The whole batch would need still more.
        add_note(error, _OUT_OF_MEMORY)
        raise
    except Coupled as fault:
        return _against(fault, probe.names, otherwise)
    except Exception as error:  # If the model itself is at fault, the whole run raises it too.
        raised = Coupled(sites.site_of_error(error), describe_error(error))
        return replace(_against(raised, probe.names, otherwise), has_raised=True)


def describe_error(error: Exception) -> str:
    """What a module does that raises ``error`` in the check, to follow its name."""
    first_line = str(error).partition("\n")[0].rstrip(".")
    return f"raises {type(error).__name__} on a few rows ({first_line})"


def _against(fault: Coupled, names: Mapping[Any, str], otherwise: str) -> Verdict:
    site = fault.site
    reason = f"{site.describe(names, otherwise)} {fault.what}"
    culprit = None if site.module is None else names.get(site.module)
    return Verdict(reason=reason, culprit=culprit, is_certain=fault.is_certain)


def as_leaves(inputs: Any) -> Any:
    """``inputs``, cut off from the caller's graph, which the check's backward must not reach."""
    with torch.inference_mode(False):
        return microbatch.map_inputs(
            lambda t: t.detach().requires_grad_() if t.requires_grad else t, inputs
        )
