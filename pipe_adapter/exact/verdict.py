"""Reach a verdict on one call: try each way to cut its inputs, until one passes the check."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pipe_adapter._utils.errors import add_note
from pipe_adapter.batch import microbatch
from pipe_adapter.batch.loss import LossOptions
from pipe_adapter.batch.microbatch import Batch, Guess, Split
from pipe_adapter.exact import sites
from pipe_adapter.exact.probe import Findings, Leaked, Probe
from pipe_adapter.exact.runs import Subject
from pipe_adapter.exact.sites import Coupled

ON_A_FEW_ROWS = " on a few rows ("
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
    tried: list[Batch] = []
    failures = []
    for guess in (guess for guess in Guess if guess <= most):
        cut = batch.like(inputs, guess) if groups else None
        if tried and (cut is None or cut.cuts_like(tried[-1])):
            continue
        tried.append(cut or batch)
        probe = Probe(subject, inputs, options if groups else None)
        probe.on_settled = on_settled
        probe.on_interrupt = lambda fault, names: on_interrupt(_against(fault, names, otherwise))
        try:
            if cut is None:
                return Verdict(probe.check_state(microbatch.split(inputs, 1, batch.batch_dim)))
            return Verdict(probe.check_rows(cut.take, groups), guess)
        except Leaked:
            raise
        except torch.cuda.OutOfMemoryError as error:  # The whole batch would need still more.
            add_note(error, _OUT_OF_MEMORY)
            raise
        except Coupled as fault:
            failures.append((True, _against(fault, probe.names, otherwise)))
        except Exception as error:  # If the model itself is at fault, the whole run raises it too.
            raised = Coupled(sites.site_of_error(error), describe_error(error))
            failures.append((False, _against(raised, probe.names, otherwise)))
    # A guess with which the model ran says more about it than one with which it raised.
    return max(failures, key=lambda failure: failure[0])[1]


def describe_error(error: Exception) -> str:
    """What a module does that raises ``error`` in the check, to follow its name."""
    first_line = str(error).partition("\n")[0].rstrip(".")
    return f"raises {type(error).__name__}{ON_A_FEW_ROWS}{first_line})"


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
