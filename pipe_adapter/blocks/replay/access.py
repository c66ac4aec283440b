"""What a stage may run, what it needs for that from earlier ones, and where it ends."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

from torch import Tensor

from pipe_adapter.blocks.replay.errors import refusal
from pipe_adapter.blocks.replay.needs import ReplayState
from pipe_adapter.blocks.replay.ownership import Unit, Weight
from pipe_adapter.blocks.replay.placeholder import Placeholder
from pipe_adapter.blocks.replay.transcript import CutKey, Log
from pipe_adapter.blocks.replay.weights import StageWeights


class NotSentError(RuntimeError):
    """A stage needs what no stage knew that it would. The next call sends it."""


class StageEnd(BaseException):
    """Carries the transcript. No ``Exception``, so that it passes the model's own handlers."""


class Access:
    def __init__(
        self, state: ReplayState, cuts: Sequence[CutKey], log: Log, weights: StageWeights
    ) -> None:
        self.used: set[int] = set()
        self.sends_all = False
        self._state = state
        self._cuts = cuts
        self._stage = len(cuts)
        self._log = log
        self._weights = weights

    def claim(self, unit: Unit) -> None:
        """Return only if this stage is to run ``unit``."""
        if unit.stage is None:
            self.use_weights(unit.weights, unit.name)
        elif unit.stage > self._stage:
            self.end(unit.name)
        elif unit.stage < self._stage:
            raise self._out_of_order(unit)

    def use_weights(self, weights: Iterable[Weight], user: str) -> None:
        foreign = [weight for weight in weights if self._stage not in weight.stages]
        for weight in foreign:
            if min(weight.stages) > self._stage:
                self.end(weight.name.rpartition(".")[0] or weight.name)
        for weight in foreign:
            self._state.news.borrowers.setdefault(weight.name, set()).add(self._stage)
        for weight in foreign:
            if weight.name not in self._weights.present:
                raise self._not_sent(user, f"the weight {weight.name}")

    def use(self, tensors: Iterable[Tensor], user: str) -> None:
        """Return only if ``tensors`` all have their values here."""
        absent = []
        for tensor in tensors:
            if (number := self._log.source_of(tensor)) is not None:
                self.used.add(number)
                if not self._log.has_values(number):
                    absent.append(self._log.placeholder(number))
            elif weight := self._weights.find(tensor):
                self.use_weights([weight], user)
            elif isinstance(tensor, Placeholder):
                raise tensor.error()
        if absent:
            raise self._not_sent(user, absent[0].what)

    def report_uses(self) -> None:
        for cut in self._cuts:
            numbers = {number for number in self.used if number < cut.numbered}
            known = self._state.needs.tensors.get(cut)
            if known is None or not numbers <= known:
                self._state.news.tensors.setdefault(cut, set()).update(numbers)

    def end(self, before: str) -> NoReturn:
        """Called from inside the forward, while it still holds its variables."""
        needs, weights = self._state.needs, self._state.ownership.weights
        present = self._weights.present
        lent = {
            name: present[name]
            for name in needs.borrowers
            if name in present and needs.crosses(weights[name], self._stage)
        }
        cut = self._log.cut(self._stage, before)
        needed = None if self.sends_all else needs.tensors.get(cut)
        self._state.has_new_route |= needed is None and not self.sends_all
        raise StageEnd(self._log.transcript(cut, needed, lent))

    def _not_sent(self, user: str, what: str) -> NotSentError:
        return NotSentError(
            f"On stage {self._stage}, {user} needs {what}, which was not sent: the forward took a "
            "branch that it had not taken before.\nMake the call again; from now on it is sent."
        )

    def _out_of_order(self, block: Unit) -> RuntimeError:
        assert block.stage is not None
        first = self._cuts[block.stage].before
        is_block = any(u.name == first and u.stage for u in self._state.ownership.units)
        return refusal(
            f"{block.name} is on stage {block.stage}, but it runs after {first}, which is on a "
            "later stage. A micro-batch never goes back.",
            "List the blocks in the order in which they run with blocks=, keep blocks that run "
            "more than once in one stage"
            if is_block
            else f"Pass placement={{{first!r}: {block.stage}}}",
        )
