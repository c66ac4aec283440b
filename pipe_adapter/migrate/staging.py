"""Tell whether it can matter that torch's Pipe and the native one form different stages.

torch's made a stage of each layer on the CPU, and ran a layer without parameters there. The native
one joins neighbours on one device, and leaves such a layer with the data. That changes the order
in which random numbers are drawn, and the device on which the output arrives.
"""

import re
from functools import cached_property

import libcst as cst

from pipe_adapter.migrate.flow import match_arguments, method_name
from pipe_adapter.migrate.layers import Layers
from pipe_adapter.migrate.program import Node

_ALWAYS_DRAWS = re.compile(r"torch\.nn\.(\w*Dropout\w*|RReLU|Transformer(\w+Layer)?)")
_DRAWS_IF_ASKED = re.compile(r"torch\.nn\.(MultiheadAttention|GRU|LSTM|RNN)")
_DRAWS = re.compile(
    r"rand|dropout|bernoulli|multinomial|normal_?$|uniform|gumbel|poisson|exponential_|rrelu|sample"
)
_HAS_PARAMETERS = re.compile(
    r"torch\.nn\.(Linear|Conv\w+|Embedding\w*|Transformer\w*|Parameter|MultiheadAttention|GRU|LSTM"
    r"|RNN|LayerNorm|GroupNorm|BatchNorm\w+)"
)
#: Placeholders for the positional arguments that come before ``dropout``.
_SIZES = ("first", "second", "third")
_KNOWN_PACKAGES = ("collections", "copy", "math", "pipe_adapter", "torch")


class Staging:
    """For a module whose layers ``Layers.tuple_source`` has found to be known."""

    def __init__(self, layers: Layers) -> None:
        self.layers, self.flow, self.program = layers, layers.flow, layers.program

    def random_source(self, module: Node) -> Node | None:
        """Return a call that may draw random numbers while ``module`` runs."""
        if self._has_fixed_stages(module):
            return None
        return self._random_layer or next(filter(self._may_draw, self._calls(module)), None)

    def stray_layer(self, module: Node) -> Node | None:
        """Return a layer that torch's Pipe may have run on the CPU while others were on a GPU."""
        if self._has_fixed_stages(module) or not self._moves_layers:
            return None
        for child in self.layers.parts.items(module):
            for made in self.layers.parts.made_at(child):
                paths = map(self.flow.callee, self._calls(made))
                if not any(map(_HAS_PARAMETERS.fullmatch, paths)):
                    return made
        return None

    @cached_property
    def _random_layer(self) -> Node | None:
        """A dropout layer may reach a model in ways that are not followed, so any one counts."""
        return next(filter(self._is_random_layer, self.program.find(cst.Call)), None)

    @cached_property
    def _moves_layers(self) -> bool:
        moves = any(method_name(call) == "to" for call in self.program.find(cst.Call))
        return moves or "cuda" in "".join(self.program.lines)

    def _has_fixed_stages(self, module: Node) -> bool:
        return set(map(self.layers.parts.callee, self.flow.origins(module))) == {"partition_model"}

    def _calls(self, module: Node) -> list[cst.Call]:
        """The calls in a module's layers, and in every class and function that those name."""
        queue = self.layers.leaves(module)
        for node in queue:
            for name in self.program.find(cst.Name, node):
                if self.program.bindings(name):
                    queue += [origin for origin in self.flow.origins(name) if origin not in queue]
        return [call for node in queue for call in self.program.find(cst.Call, node)]

    def _is_random_layer(self, call: cst.Call) -> bool:
        path = self.flow.callee(call)
        if _ALWAYS_DRAWS.fullmatch(path):
            args = match_arguments(call, ["p"] if "Dropout" in path else _SIZES) or {}
            return not self._is_zero(args.get("p") or args.get("dropout"))
        if _DRAWS_IF_ASKED.fullmatch(path):
            plain = match_arguments(call, _SIZES[:2] if "Attention" in path else _SIZES)
            return plain is None or ("dropout" in plain and not self._is_zero(plain["dropout"]))
        return False

    def _is_zero(self, arg: cst.Arg | None) -> bool:
        origins = self.flow.origins(arg.value) if arg else []
        return bool(origins) and all(self.program.text(o) in ("0", "0.", "0.0") for o in origins)

    def _may_draw(self, call: cst.Call) -> bool:
        path = self.layers.parts.callee(call)
        if "." in path and path.partition(".")[0] not in _KNOWN_PACKAGES:
            return True
        function = self.program.enclosing(call, cst.FunctionDef)
        if function is None or function.name.value == "__init__":
            return False  # It draws initial weights, before there is a pipe.
        keywords = [arg.keyword.value for arg in call.args if arg.keyword]
        name = path.rpartition(".")[2] or method_name(call) or ""
        return bool(_DRAWS.search(name)) or "dropout_p" in keywords
