"""For layers in a row that fail the check together: split the longest runs of them that pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from pipe_adapter.exact.verdict import Verdict
from pipe_adapter.runtime.skip import skip_routes


@dataclass
class LayerSequence:
    names: Sequence[str]
    layers: Sequence[nn.Module]
    stages: Sequence[int]
    judge: Callable[[range, Any], Verdict]
    """Checks some layers on the value that the first of them gets."""
    run: Callable[[range, Any, Verdict], Any]
    """Runs them on it, split if the verdict allows."""

    def __call__(self, value: Any, verdict: Verdict) -> Any:
        """Run all layers on ``value``, given the ``verdict`` against splitting them all."""
        count, start = len(self.layers), 0
        # A stashed tensor is not joined, so nothing ends between a stash and its pop.
        routes = skip_routes(self.layers)
        cuts = [i for i in range(count + 1) if not any(a < i <= b for _, a, b in routes)]
        while start < count:
            stop, culprit = count, start
            if start:
                verdict = self._judge(range(start, stop), value)
            while verdict.findings is None and self._overlap(range(start, stop)):
                culprit = self._culprit(verdict, range(start, stop))
                stop = max(cut for cut in cuts if cut <= culprit)
                verdict = self._judge(range(start, stop), value)
            if verdict.findings is None:
                stop = min(cut for cut in cuts if cut > culprit)
                stop = stop if self._overlap(range(stop, count)) else count
            value, start = self.run(range(start, stop), value, verdict), stop
        return value

    def _judge(self, layers: range, value: Any) -> Verdict:
        return self.judge(layers, value) if self._overlap(layers) else Verdict()

    def _overlap(self, layers: range) -> bool:
        """Splitting gains nothing within one stage."""
        return bool(layers) and self.stages[layers[0]] != self.stages[layers[-1]]

    def _culprit(self, verdict: Verdict, layers: range) -> int:
        """The position of the layer at fault. If that is not known, the last is the likeliest."""
        path = f"{verdict.culprit}."
        return next((i for i in layers if path.startswith(f"{self.names[i]}.")), layers[-1])
