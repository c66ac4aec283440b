"""Find the stages in a state dict's keys, and the layers that their entries stand for.

A *slot* is the path of one layer in one stage. For four layers and ``balance=[2, 2]``::

    plain                 0               1               2               3
    convert_to_balance    0.0             0.1             1.0             1.1
    fairscale, torchgpipe partitions.0.0  partitions.0.1  partitions.1.2  partitions.1.3
    torch                 partitions.0.0  partitions.0.1  partitions.1.0  partitions.1.1

fairscale and torchgpipe keep each layer's name. The others count from 0 in every stage, so a
slot's layer depends on the sizes of the earlier stages, and a layer without state has no key.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

PARTITIONS = "partitions."
PIPE_KEY = re.compile(r"(|.*?\.)partitions\.[0-9]+\.[^.]+\.")  # Captures the pipe's prefix.

# A score, and the earliest and latest starts of the stages that reach it.
_Best = tuple[int, list[int], list[int]]


@dataclass(frozen=True)
class Slots:
    root: str
    stages: dict[int, list[str]]  # In order, the labels that are known in each stage.
    complete: bool  # Whether `_metadata` listed them, so that no layer is hidden.
    balance: list[int] | None

    @classmethod
    def find(
        cls,
        root: str,
        keys: Iterable[str],
        modules: Iterable[str],
        balance: list[int] | None = None,
    ) -> "Slots":
        """Read the slots under ``root`` from the keys and from the paths in ``_metadata``.

        A given ``balance`` is taken on trust; see :meth:`fits_balance`.
        """
        slot = re.escape(root) + r"([0-9]+)\.([^.]+)"
        seen = _group(re.match(slot + r"\.", key) for key in keys)
        listed = _group(re.fullmatch(slot, path) for path in modules)
        # Metadata outlives edits to the keys, so it counts only if it still describes them.
        if (
            listed
            and list(listed) == list(range(len(listed)))
            and all(set(labels) <= set(listed.get(stage, ())) for stage, labels in seen.items())
        ):
            return cls(root, listed, True, balance or [len(labels) for labels in listed.values()])
        return cls(root, seen, False, balance)

    def path(self, stage: int, label: str) -> str:
        return f"{self.root}{stage}.{label}"

    @property
    def labels(self) -> list[str]:
        return [label for labels in self.stages.values() for label in labels]

    def fits_balance(self) -> bool:
        """Whether the stages have room for their labels."""
        sizes = {stage: len(labels) for stage, labels in self.stages.items()}
        if self.balance is None:
            return True
        if self.complete:
            return list(sizes.values()) == self.balance
        return all(s < len(self.balance) and size <= self.balance[s] for s, size in sizes.items())

    def may_be_named(self) -> bool:
        """Whether the labels can be the layers' own names."""
        if not self.fits_balance() or len(set(self.labels)) < len(self.labels):
            return False
        if self.complete or not all(map(str.isdecimal, self.labels)):
            return True
        # The layers of an nn.Sequential that are named by numbers are named by their positions.
        spans = [(s, min(map(int, ls)), max(map(int, ls))) for s, ls in self.stages.items()]
        if self.balance is not None:
            ends = list(accumulate(self.balance, initial=0))
            return all(ends[stage] <= low and high < ends[stage + 1] for stage, low, high in spans)
        steps = pairwise([(-1, -1, -1), *spans])
        return all(low - high >= after - before for (before, _, high), (after, low, _) in steps)

    def may_be_counted(self) -> bool:
        """Whether the labels can be positions within their stages."""
        if not self.fits_balance() or not all(map(str.isdecimal, self.labels)):
            return False
        sizes = self.balance
        return sizes is None or all(max(map(int, ls)) < sizes[s] for s, ls in self.stages.items())

    def by_name(self) -> dict[str, str]:
        """Map each slot to its layer's name, taking the labels as names."""
        return {self.path(s, label): label for s, ls in self.stages.items() for label in ls}

    def by_position(self, starts: Sequence[int], names: Sequence[str]) -> dict[str, str]:
        """Map each slot to one of ``names``, given where each of ``self.stages`` starts."""
        return {
            self.path(stage, label): names[start + int(label)]
            for start, (stage, labels) in zip(starts, self.stages.items(), strict=True)
            for label in labels
            if start + int(label) < len(names)
        }

    def starts(self, balance: Sequence[int]) -> list[int]:
        """Where each of ``self.stages`` starts under ``balance``."""
        offsets = list(accumulate(balance, initial=0))
        return [offsets[stage] for stage in self.stages]

    def best_starts(
        self, names: Sequence[str], score: Callable[[str, str], int]
    ) -> list[list[int]]:
        """Place the stages so that ``score(slot, name)`` adds up to the most.

        Return the earliest and the latest such placement: any other lies between the two.
        A stage that starts at ``len(names)`` lies beyond the model.
        """
        if self.balance is not None:
            return [self.starts(self.balance)]
        end = len(names)
        # For each position that the stage may start at, the best placements up to there.
        reach: dict[int, _Best] = {0: (0, [], [])}
        gap, previous = 0, -1
        for stage, labels in self.stages.items():
            gap += stage - previous - 1  # A stage with no key has at least one layer.
            earlier, reach = sorted(reach.items(), reverse=True), {}
            best: _Best = (-1, [], [])
            for start in range(min(earlier[-1][0] + gap, end), end + 1) if stage else [0]:
                while earlier and min(earlier[-1][0] + gap, end) <= start:
                    best = _better(best, earlier.pop()[1])
                spots = [(label, start + int(label)) for label in labels]
                gain = sum(score(self.path(stage, x), names[i]) for x, i in spots if i < end)
                reach[start] = (best[0] + gain, [*best[1], start], [*best[2], start])
            gap, previous = max(map(int, labels)) + 1, stage
        best = (-1, [], [])
        for placement in reach.values():
            best = _better(best, placement)
        return [best[1], best[2]]


def _better(early: _Best, late: _Best) -> _Best:
    if early[0] == late[0]:
        return early[0], early[1], late[2]
    return max(early, late)


def looks_staged(keys: Iterable[str]) -> bool:
    """Whether the keys could be those of a ``convert_to_balance`` result."""
    return all(re.match(r"[0-9]+\.[0-9]+\.", key) for key in keys)


def _group(matches: Iterable[re.Match[str] | None]) -> dict[int, list[str]]:
    stages: dict[int, dict[str, None]] = {}
    for match in filter(None, matches):
        stages.setdefault(int(match[1]), {})[match[2]] = None
    return {stage: list(stages[stage]) for stage in sorted(stages)}
