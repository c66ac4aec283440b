"""Measure one case: check the numbers, choose thread counts, time in turns, then take memory."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from torch import Tensor

from pipe_adapter.bench.agreement import check_agreement
from pipe_adapter.bench.case import Case, Unavailable
from pipe_adapter.bench.child import Failed
from pipe_adapter.bench.labels import find_rival, labels
from pipe_adapter.bench.results import Outcome, Row
from pipe_adapter.bench.rivals import reference_for
from pipe_adapter.bench.runner import Runner
from pipe_adapter.bench.workloads import WORKLOADS

TUNING_ROUNDS = 2
Progress = Callable[[str], None]


def measure(case: Case, progress: Progress = lambda _: None) -> Outcome:
    """A rival that fails is recorded in the outcome, and the others go on."""
    outcome = Outcome(case)
    differences = _check(outcome, progress)
    with ExitStack() as stack:
        timers = {}
        for label in differences:
            progress(f"choosing threads for {label}")
            with _recording_failure(outcome, label):
                timers[label] = _best_threads(case, label, stack)
        _take_turns(outcome, timers, progress)
    outcome.rows += [
        Row(label, timer.runner.threads, timer.samples, differences[label])
        for label, timer in timers.items()
        if label not in outcome.failed
    ]
    if case.memory:
        _add_memory(outcome, progress)
    return outcome


@contextmanager
def _recording_failure(outcome: Outcome, label: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        outcome.left_out[label] = str(error)
    except Failed as error:
        outcome.failed[label] = str(error)


def _check(outcome: Outcome, progress: Progress) -> dict[str, float | None]:
    """Return the rivals that may be timed, each with its difference from the reference."""
    case, workload = outcome.case, WORKLOADS.get(outcome.case.model)
    # Each library draws dropout in its own order, so equal seeds would not give equal numbers.
    zeroed = [name for name in workload.zeroed if case.sizes[name]] if workload else []
    exact = replace(case, sizes=case.sizes | dict.fromkeys(zeroed, 0.0))
    if zeroed:
        outcome.notes.append(f"The check ran with {' and '.join(zeroed)} at 0; the timing did not.")

    def values(label: str) -> dict[str, Tensor]:
        progress(f"checking {label}")
        # One thread for all, so that every rival adds its floats up in the same order.
        with closing(Runner(exact, label, threads=1)) as runner:
            return runner.values()

    reference = reference_for(case.model)
    with _recording_failure(outcome, reference):
        wanted = values(reference)
    if outcome.failed:
        return {}
    split_statistics = workload and workload.batch_norm and case.microbatches > 1
    differences: dict[str, float | None] = {}
    for label in labels(case):
        if split_statistics and find_rival(case, label)[0].whole_batch:
            differences[label] = None
            outcome.notes.append(
                f"{label} is unchecked: its batch norm sees the whole batch, a pipeline's does not."
            )
            continue
        with _recording_failure(outcome, label):
            differences[label] = check_agreement(values(label), wanted, case.tolerance)
    return differences


class Timer:
    """Takes samples of a step's time, each the mean over about ``seconds``."""

    def __init__(self, runner: Runner, seconds: float) -> None:
        self.runner = runner
        self.samples: list[float] = []
        self._seconds = seconds
        self._steps = 1

    def sample(self) -> None:
        while True:
            elapsed = self.runner.time(self._steps)
            each = elapsed / self._steps
            self._steps = max(1, math.ceil(self._seconds / each))
            if elapsed >= self._seconds / 2:
                self.samples.append(each)
                return


def _best_threads(case: Case, label: str, stack: ExitStack) -> Timer:
    """Start the rival once for each thread count, and keep the fastest."""
    timers = []
    for threads in case.threads:
        runner = stack.enter_context(closing(Runner(case, label, threads)))
        runner.time(case.warmup)
        timers.append(Timer(runner, case.seconds))
    if len(timers) > 1:
        for timer in timers * TUNING_ROUNDS:
            timer.sample()
        timers.sort(key=lambda timer: min(timer.samples))
    best, *others = timers
    for timer in others:
        timer.runner.close()
    best.samples.clear()  # They won for being low, so they would flatter the rival.
    return best


def _take_turns(outcome: Outcome, timers: dict[str, Timer], progress: Progress) -> None:
    order = deque(timers)
    for turn in range(outcome.case.rounds):
        progress(f"timing round {turn + 1} of {outcome.case.rounds}")
        for label in order:
            if label not in outcome.failed:
                with _recording_failure(outcome, label):
                    timers[label].sample()
        order.rotate()  # No rival always has the same place in a round.


def _add_memory(outcome: Outcome, progress: Progress) -> None:
    for row in outcome.rows:
        progress(f"measuring the memory of {row.rival}")
        with (
            _recording_failure(outcome, row.rival),
            closing(Runner(outcome.case, row.rival, row.threads)) as runner,
        ):
            try:
                row.memory = runner.memory()
            except Unavailable as error:
                outcome.notes.append(f"Memory was not measured: {error}.")
                return
