"""Keep a verdict for each kind of call of one pipe, and run the check when there is none."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.errors import warn
from pipe_adapter.batch import cutting
from pipe_adapter.batch.loss import LossOptions, LossRule, NeedsWholeBatch
from pipe_adapter.batch.microbatch import Batch
from pipe_adapter.batch.weighing import LossCheck
from pipe_adapter.exact.explanation import Explanation, NotSplitWarning
from pipe_adapter.exact.kinds import Switches, kind_of
from pipe_adapter.exact.loss_check import check_loss
from pipe_adapter.exact.module_state import ModuleState
from pipe_adapter.exact.runs import Subject
from pipe_adapter.exact.verdict import Verdict, judge
from pipe_adapter.runtime.engine import Engine
from pipe_adapter.runtime.task import current

T = TypeVar("T")

_MOST_VERDICTS = 1024


class Checker:
    def __init__(self, engine: Engine) -> None:
        self.latest: Explanation | None = None
        self.engine = engine
        self._verdicts: dict[Hashable, Verdict] = {}
        self._steps: dict[Hashable, LossRule | str | None] = {}
        """For each kind of step that has run: the rule of its loss, or why it has none."""
        self._switches: Switches | None = None
        self._warned: set[str] = set()
        self._call = _Call()

    def __reduce__(self) -> tuple[Any, ...]:
        return Checker, (self.engine,)  # A copy or an unpickled pipe checks for itself.

    def explaining(self, balance: Sequence[int], run: Callable[[Explanation], T]) -> T:
        """Call ``run`` with the explanation to fill in. The call may be part of another."""
        call = self._call
        if current.draws_nothing or call.explanation is not None:
            return run(Explanation() if current.draws_nothing else call.explanation)  # type: ignore[arg-type]
        explanation, call.tentative = Explanation(balance=balance, devices=self.engine.devices), []
        try:
            call.explanation = explanation
            result = run(explanation)
            call.explanation = None
        except BaseException:
            call.explanation = None
            for key in call.tentative:  # The input may have been at fault, and not the model.
                self._verdicts.pop(key, None)
                self._steps.pop(key, None)
            raise
        self.latest = explanation
        self._warn(explanation)
        return result

    def _warn(self, explanation: Explanation) -> None:
        reason, overlaps = explanation.reason, len(set(explanation.devices)) > 1
        if reason is None or reason in self._warned:
            return
        if not explanation.split and (overlaps or explanation.holds_all):
            cost = "The model runs on the whole batch" + ", one stage at a time" * overlaps
        elif explanation.holds_all:
            cost = "train_step holds the activations of all micro-batches"
        else:
            return
        self._warned.add(reason)
        warn(f"{cost}, because {reason}.\n{explanation.advice}", NotSplitWarning)

    def verdict(
        self, subject: Subject, batch: Batch, chunks: int, options: LossOptions | None = None
    ) -> Verdict:
        """Whether ``subject`` may be split into ``chunks``; with ``options``, for a step."""
        if torch_compat.is_transformed():
            return Verdict(reason="the check cannot run under torch.func or torch.jit.trace")
        if current.is_probing or batch.count(chunks) < 2:
            return Verdict()
        rows = batch.rows
        groups = None if batch.is_pre_chunked else rows_to_check(rows, chunks)
        kind = subject.name, _kind(batch, options, subject.devices), len(groups[1]) if groups else 0
        key = self._read_switches(subject.roots), kind
        if (verdict := self._verdicts.get(key)) is None:
            verdict = self.engine.paused(
                partial(self._check, subject, batch, groups, options, kind)
            )
        return verdict

    def _check(
        self, subject: Subject, batch: Batch, groups: Any, options: LossOptions | None, kind: Any
    ) -> Verdict:
        # Another caller's task may have had the model rebound when the switches were read.
        keys = [(self._read_switches(subject.roots), kind)]
        if keys[0] in self._verdicts:
            return self._verdicts[keys[0]]

        def on_settled() -> None:  # The second call finds the model set up, and needs no check.
            keys.append((Switches(subject.roots).read(), kind))

        keep = partial(self._verdicts.__setitem__, keys[0])
        verdict = judge(subject, batch, groups, options, on_settled=on_settled, on_interrupt=keep)
        if len(self._verdicts) >= _MOST_VERDICTS:
            self._verdicts.clear()
        if verdict.findings is not None:
            self._verdicts.update(dict.fromkeys(keys, verdict))
        elif verdict.is_certain:
            self._verdicts[keys[0]] = verdict
            self._call.tentative.append(keys[0])
        return verdict

    def _read_switches(self, roots: Mapping[str, Any]) -> Hashable:
        if self._switches is None or not self._switches.follows(roots):
            self._switches = Switches(roots)
        return self._switches.read()

    def step(
        self,
        subject: Subject,
        batch: Batch,
        chunks: int,
        options: LossOptions,
        rule: LossRule | None,
        split: Callable[[LossRule | LossCheck | None], T],
        whole: Callable[[str], T],
    ) -> T:
        """Run a step with a backward for each micro-batch, or else with one for all of them.

        The first step of a kind shows which, at its first loss and so before any backward. What it
        has done until then is taken back.

        Args:
            rule: That of the loss, if the check of the model has found it.
            split: Runs the step, given the rule or a check that finds it.
            whole: Runs the step with one backward, given the reason.
        """
        kind = _kind(batch, options, subject.devices), batch.count(chunks) > 1
        key = self._read_switches(subject.roots), kind
        found: list[LossRule] = []

        def check(*given: Any) -> LossRule:
            running = [module for root in subject.roots.values() for module in root.modules()]
            found.append(check_loss(options, subject.devices, *given, running=running))
            return found[0]

        given = rule or (None if options.loss_fn is None else check)
        if key in self._steps:
            known = self._steps[key]
            return whole(known) if isinstance(known, str) else split(known or given)
        roots = {**subject.roots, "loss_fn": options.loss_fn}
        capture = partial(ModuleState, roots, subject.devices, copies_buffers=rule is None)
        state = self.engine.paused(capture)
        if len(self._steps) >= _MOST_VERDICTS:
            self._steps.clear()
        try:
            result = split(given)
        except NeedsWholeBatch as refusal:
            self.engine.paused(state.restore)
            reason = refusal.reason
            if refusal.is_certain:
                self._steps[key] = reason
                self._call.tentative.append(key)
        else:
            self._steps[key] = found[0] if found else None
            return result
        del state
        return whole(reason)


class _Call(threading.local):
    explanation: Explanation | None = None

    def __init__(self) -> None:
        self.tentative: list[Hashable] = []


def rows_to_check(rows: int, chunks: int) -> list[list[int]]:
    """One row and two, from all over the batch; or one and one, if no micro-batch has more."""
    if cutting.chunk_sizes(rows, chunks)[0] == 1:
        return [[0], [rows - 1]]
    return [[0], [rows // 2, rows - 1]]


def _kind(batch: Batch, options: LossOptions | None, devices: Sequence[torch.device]) -> Hashable:
    autocast = [torch_compat.autocast_dtype(kind) for kind in {"cpu", *(d.type for d in devices)}]
    loss = options and (kind_of(options.loss_fn, -1), options.has_weights)
    arguments = kind_of(batch.value, batch.rows, depth=6), batch.is_ragged
    return arguments, batch.batch_dim, loss, torch.is_grad_enabled(), *autocast
