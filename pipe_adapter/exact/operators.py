"""What the check knows about ATen's operators."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipe_adapter._utils import torch_compat


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_REDUCTIONS = _names(
    """sum nansum mean max min amax amin aminmax argmax argmin var std var_mean std_mean norm prod
    linalg_vector_norm logsumexp median nanmedian mode kthvalue any all count_nonzero"""
)
_ALONG_A_DIM = _names("softmax log_softmax cumsum cumprod cummax cummin logcumsumexp roll flip")
ORDERINGS = _names("sort topk")
_OF_ALL_ELEMENTS = _names("bincount histc equal allclose")
PRODUCTS = _names("mm addmm bmm baddbmm mv addmv dot grouped_mm convolution")
THRESHOLDS = _names("gt ge lt le isnan isinf")
"""On floats, they test activations. Other tests are of masks, which may be floats too."""
SUMS = _names("sum mean")
LINEAR = SUMS | _names("add sub rsub neg mul div to_copy copy clone stack cat unsafe_view")
DYNAMIC = _names("nonzero masked_select unique2 unique_dim unique_consecutive pack_padded_sequence")
"""The size of their result depends on the values."""
SCATTERS = _names(
    "index_add index_put index_put_impl index_copy scatter scatter_add masked_scatter"
)
INDEXING = SCATTERS | _names("index index_select gather embedding grouped_mm repeat_interleave")
CHOICES = ORDERINGS | _names("max min argmax argmin")
"""They choose indices by comparing values, so rounding may change their result a lot."""

# What stands for each draw. Dropout keeps every value, and LayerDrop every layer.
_DRAWS = {"bernoulli": 1.0, "uniform": 0.999, "rand": 0.999, "normal": 0.5, "randn": 0.5}
_DRAWS |= {"exponential": 1.0, "rand_like": 0.999, "randn_like": 0.5}


class Operator(NamedTuple):
    name: str
    """Without leading and trailing underscores, so that the forms in place share it."""
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    """The arguments that it writes to."""
    is_view: bool
    is_random: bool
    has_extent: bool
    reads_values: bool
    """False if only its arguments' shapes matter."""

    def bind(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | dict(zip(self.arguments, args, strict=False)) | kwargs


@functools.cache
def describe(func: Any) -> Operator:
    schema, name = func._schema, func.overloadpacket.__name__.strip("_")
    declared = torch_compat.arguments_of(func)
    arguments = tuple(argument.name for argument in declared)
    written = tuple(a.name for a in declared if a.alias_info and a.alias_info.is_write)
    has_extent = name in _REDUCTIONS | _ALONG_A_DIM | ORDERINGS | _OF_ALL_ELEMENTS | PRODUCTS
    return Operator(
        name,
        arguments,
        {argument.name: argument.default_value for argument in declared},
        written,
        is_view=not written and any(result.alias_info for result in schema.returns),
        is_random=torch.Tag.nondeterministic_seeded in func.tags or "dropout_p" in arguments,
        has_extent=has_extent or "reduction" in arguments,
        reads_values=not (name.endswith("_like") or name.startswith("new_")),
    )


def extent(operator: Operator, given: dict[str, Any], result: Any) -> int:
    """How many of an operator's input values go into each of its results."""
    name, first = operator.name, given[operator.arguments[0]]
    if name in PRODUCTS:
        left = given[operator.arguments[1]] if "add" in name else first
        return left.size(1 if name == "convolution" else -1)
    if name in _ALONG_A_DIM | ORDERINGS:
        dims = given.get("dim", given.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims or range(first.dim())
        return math.prod(first.size(dim) for dim in dims) if first.dim() else 1
    if name in _OF_ALL_ELEMENTS:
        return first.numel()
    return first.numel() // max(result.numel(), 1)


def normalizes_over_rows(operator: Operator, given: dict[str, Any]) -> bool:
    """Instance norm is batch norm on one row."""
    is_training = given.get("training", "with_update" in operator.name)
    return bool(is_training) and len(given["input"]) > 1


def without_dropout(operator: Operator, given: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments with which a fused kernel drops nothing; None if it is no such kernel."""
    rates = {name: 0.0 for name in ("dropout_p", "dropout") if name in given}
    return given | rates if rates else None


def is_seed(operator: Operator, given: dict[str, Any], result: Any) -> bool:
    """Whether this is how cuDNN seeds a recurrent layer's dropout: one integer of any size."""
    is_unbounded = operator.name == "random" and "to" not in given
    return is_unbounded and result.dtype == torch.int64 and not result.dim() and not result.is_cpu


def draw_nothing(operator: Operator, given: dict[str, Any], result: Any) -> bool:
    """Overwrite a random ``result`` with values that are the same for every row, if we know any."""
    name, first = operator.name, given[operator.arguments[0]]
    if name == "native_dropout":
        keep = 1 - given["p"] if given["train"] is not False else 1
        result[0].copy_(first / keep if keep else first * 0)
        result[1].fill_(bool(keep))
    elif name == "bernoulli" and isinstance(chance := given.get("p"), Tensor):
        result.copy_(chance >= 0.5)
    elif name == "bernoulli" and chance is None:
        result.copy_(first >= 0.5)
    elif name in ("uniform", "normal"):
        low, high = (given[key] for key in (("from", "to") if "to" in given else ("mean", "std")))
        result.zero_().add_(low + _DRAWS[name] * (high - low if name == "uniform" else high))
    elif name in ("randint", "randint_like"):
        result.fill_(given["high"] - 1)
    elif name == "multinomial":
        result.copy_(first.topk(1).indices)
    elif name in _DRAWS:
        result.fill_(_DRAWS[name])
    else:
        return False
    return True
