"""Watch the operators of one run of the check.

An operator works across rows if the number of values that go into each result differs between the
few rows and a part of them, at the same line of code. That needs no tolerance, and does not wait
for a branch to be taken. Its result is followed: it is harmless if it is dropped, or if it only
adds up to a scalar output, such as the loss.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from enum import Enum
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.torch_compat import storage_id
from pipe_adapter.batch import torch_losses
from pipe_adapter.exact import operators, sites
from pipe_adapter.exact.module_state import ModuleState, has_memory
from pipe_adapter.exact.operators import Operator
from pipe_adapter.exact.rounding import Rounding
from pipe_adapter.exact.sites import Coupled, Site

_MOST_FORCED = 64  # Answers at one line, which may be a loop's condition.


class Use(Enum):
    """What a value from several rows may be used for."""

    SUM = "a sum or a mean, which may be added to others and scaled"
    COUNT = "a count or a test of integers, which may choose indices and shortcuts"
    NONE = "anything else"


class Taint(NamedTuple):
    use: Use
    site: Site
    operator: str
    is_mean: bool = False
    """Whether a mean, or a term that every micro-batch has in full, went into it."""
    is_sum: bool = False
    is_selected: bool = False
    """Whether the number of values that went into it depends on the data."""
    is_over_elements: bool = False
    """Whether there was more than one for each row, and its divisor is not the batch's count."""
    cautious: bool | None = None
    """For ``any`` and ``all``: the answer that more rows could give in the place of the other."""

    def fault(self) -> Coupled:
        return Coupled(self.site, f"mixes rows in {self.operator}")


class Branch(NamedTuple):
    """Python has read a test of several rows."""

    site: Site
    taint: Taint


class Observer(torch_compat.UncompiledDispatchMode):
    """Takes the chance out of random operators, and notes what a forward does with its rows.

    Args:
        states: They get to copy a tensor of theirs before it is written to.
        whole: The observer of the run on all the rows, if this is a run on some.
        forces: Whether each branch on several rows gets the answer that other rows might give,
            except at the lines in ``guards``.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        states: Iterable[ModuleState],
        rounding: Rounding,
        whole: "Observer | None" = None,
        *,
        forces: bool = False,
        guards: Collection[Hashable] = (),
    ) -> None:
        super().__init__()
        self.is_forward = True
        self.is_strict = True
        """Whether to stop at once at what cannot be split."""
        self.is_packed = False
        """Whether the rows are documents in one row, so that attention runs along them all."""
        self.is_validating = False
        """Whether the values that are read now serve only one of torch's checks of its input."""
        self.rounding = rounding
        self.may_share_draw: Callable[[], bool] = lambda: False
        self.shares_draws = False
        self.draws_on_cpu = False
        self.has_read_a_count = False
        """Whether Python has read a count over rows since the last block began."""
        self.dtypes: set[torch.dtype] = set()
        self.draws: dict[Hashable, list[tuple[torch.Size, Site]]] = defaultdict(list)
        self.branches: dict[Hashable, Branch] = {}
        self.forced: list[Hashable] = []
        self.writes: dict[str, Site] = {}
        """Where each tensor of the state was first written to, by its path."""
        self.changed_setting: Site | None = None
        self.on_result: Callable[[Operator, Tensor], None] | None = None
        self._states, self._whole = list(states), whole
        self._forces, self._guards = forces, guards
        self._extents: dict[Hashable, set[int]] = defaultdict(set)
        self._settings = _process_settings()
        # By storage, which covers views. A weak reference keeps a storage's id from being reused.
        self._taints: dict[int, Taint] = {}
        self._selections: set[int] = set()
        self._float_tests: set[int] = set()
        self._storages: list[StorageWeakRef] = []

    def taint_of(self, tensor: Tensor) -> Taint | None:
        return self._taints.get(storage_id(tensor))

    def is_selection(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._selections

    def add_selections(self, tensors: list[Tensor]) -> None:
        """These inputs have sizes that depend on the data, and not on the rows alone."""
        self._selections.update(self._keys(tensors))

    def accept_as_mean(self, tensor: Tensor) -> None:
        """``tensor`` is a mean whose divisor is the whole batch's."""
        if (taint := self.taint_of(tensor)) is not None:
            self._taints[storage_id(tensor)] = Taint(*taint[:3], is_mean=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "_schema") or (operator := operators.describe(func)).is_view:
            return torch_compat.redispatch(func, args, kwargs)
        if operator.written:
            self._before_write(operator, args, kwargs)
        is_norm = "batch_norm" in operator.name and self.is_forward and self.is_strict
        if is_norm and operators.normalizes_over_rows(operator, operator.bind(args, kwargs)):
            raise Coupled(_here(), "takes its statistics from the whole batch")
        if operator.is_random:
            result = self._draw(func, operator, args, kwargs)
        else:
            result = self.rounding.adjust(operator, args, kwargs, func(*args, **kwargs))
        if not self.is_forward:
            return result
        if self._whole is not None and not self.changed_setting:
            self.changed_setting = _here() if _process_settings() != self._settings else None
        first = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(first, Tensor):
            return self._python_value(operator, args, kwargs, result)
        self.dtypes.add(first.dtype)
        if self.on_result is not None:
            self.on_result(operator, first)
        taint = self._reduce(operator, args, kwargs, first) if operator.has_extent else None
        if self._whole is not None and operator.reads_values:
            self._follow(operator, args, kwargs, result, taint)
        return result

    def _before_write(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> None:
        given = operator.bind(args, kwargs)
        for tensor in _tensors_in(given[name] for name in operator.written):
            for state in self._states:
                if (place := state.preserve(tensor)) is not None:
                    self.writes.setdefault(place.path, _here())

    def _draw(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        given = operator.bind(args, kwargs)
        is_off = 0 in (given.get(name) for name in ("dropout_p", "dropout", "train", "training"))
        on_cpu = not accelerator.has_generator(_device_of(args, kwargs))
        if (calm := operators.without_dropout(operator, given)) is not None:
            self.draws_on_cpu |= on_cpu and not is_off
            positional = operator.arguments[: len(args)]
            return func(*[calm[name] for name in positional], **{key: calm[key] for key in kwargs})
        result = func(*args, **kwargs)
        drawn = result[0] if isinstance(result, tuple) else result
        is_shared = operator.name == "rand" and on_cpu and not drawn.dim() and self.may_share_draw()
        self.shares_draws |= is_shared
        self.draws_on_cpu |= on_cpu and not (is_off or is_shared)
        # A weight that is drawn in place is a lazy layer's, and starts from the same seed each run.
        if is_off or (operator.written and isinstance(args[0], nn.Parameter)):
            return result
        if operators.is_seed(operator, given, result):
            return result
        if not operators.draw_nothing(operator, given, result) and self.is_strict:
            raise Coupled(_here(), f"draws with {operator.name}, which the check cannot repeat")
        if self.is_forward and drawn.numel() and not is_shared:
            frame = sites.model_frame()
            self.draws[_key(frame, operator)].append((drawn.shape, sites.site_of(frame)))
        return result

    # Following what comes from several rows.

    def _reduce(self, operator: Operator, args: Any, kwargs: Any, result: Any) -> Taint | None:
        """The taint of an operator's result, if it works across rows."""
        given, frame = operator.bind(args, kwargs), sites.model_frame()
        if given.get("reduction") == 0:  # A loss for each element.
            return None
        key, extent = _key(frame, operator), operators.extent(operator, given, result)
        if self._whole is None:
            self._extents[key].add(extent)
            return None
        # A selection may be empty in every run.
        is_total = isinstance(result, Tensor) and not result.dim() and not extent
        if extent in self._whole._extents.get(key, (extent,)) and not is_total:
            return None
        if self.is_packed and isinstance(result, Tensor) and result.numel() > 1:
            return None  # Only the values can show whether a mask keeps the documents apart.
        name, values = operator.name, args[0]
        taint = Taint(Use.NONE, sites.site_of(frame), name.removesuffix("_forward"))
        if not values.is_floating_point() and storage_id(values) not in self._float_tests:
            if name in operators.ORDERINGS:
                return None  # A mixture of experts groups its tokens so.
            if name not in ("max", "min", "amax", "amin", "aminmax", "roll", "flip"):
                cautious = {"any": True, "all": False, "equal": False}.get(name)
                return taint._replace(use=Use.COUNT, cautious=cautious)
        elif values.is_floating_point() and isinstance(result, Tensor) and result.numel() == 1:
            is_mean = name == "mean" or given.get("reduction") == 1
            counts_labels = is_mean and "ignore_index" in given
            if (name in operators.SUMS or "reduction" in given) and not counts_labels:
                return taint._replace(
                    use=Use.SUM,
                    is_mean=is_mean,
                    is_sum=not is_mean,
                    is_selected=storage_id(values) in self._selections,
                    is_over_elements=extent != len(self.rounding.rows),
                )
        return taint._replace(use=Use.COUNT) if name == "histc" else taint

    def _follow(self, operator: Operator, args: Any, kwargs: Any, result: Any, own: Any) -> None:
        results = _tensors_in([result])
        is_test = results[0].dtype == torch.bool
        is_dynamic = operator.name in operators.DYNAMIC or operator.name == "index"
        if not (own or is_test or is_dynamic or self._taints or self._selections):
            return
        inputs = _tensors_in((*args, *kwargs.values()))
        ids = list(map(storage_id, inputs))
        is_threshold = operator.name in operators.THRESHOLDS and inputs[0].is_floating_point()
        if is_test and (is_threshold or not self._float_tests.isdisjoint(ids)):
            self._float_tests.update(self._keys(results))
        if _selects(operator, inputs) or not self._selections.isdisjoint(
            ids[:1] if operator.name in operators.SCATTERS else ids
        ):
            self._selections.update(self._keys(results))
        taints = [self._taints.get(key) for key in ids]
        taint = _combine(operator, args, inputs, taints, results[0]) if any(taints) else None
        if taint is None or (own is not None and own.use is Use.NONE is not taint.use):
            taint = own
        if taint is not None:
            self._taints.update(dict.fromkeys(self._keys(results), taint))

    def _keys(self, tensors: list[Tensor]) -> list[int]:
        stored = list(filter(has_memory, tensors))
        self._storages += [StorageWeakRef(torch_compat.storage_of(tensor)) for tensor in stored]
        return list(map(storage_id, stored))

    def _python_value(self, operator: Operator, args: Any, kwargs: Any, value: Any) -> Any:
        taint = self._reduce(operator, args, kwargs, value) if operator.has_extent else None
        if operator.name == "local_scalar_dense" and not self.is_validating:
            taint = self.taint_of(args[0])
        return value if taint is None else self.read(taint, value)

    def read(self, taint: Taint, value: Any) -> Any:
        """Python reads ``value``, which comes from several rows. Returns what it is to get."""
        if not isinstance(value, bool):
            if taint.use is not Use.COUNT:
                raise taint.fault()
            self.has_read_a_count = True
            return value
        frame = sites.model_frame()
        # A library's tests of integers are checks of its input, and shortcuts such as "no padding".
        is_trusted = taint.cautious in (None, value) or sites.is_in_library(frame)
        key = frame.f_code, frame.f_lasti
        if (taint.use is Use.COUNT and is_trusted) or key in self._guards:
            return value
        self.branches.setdefault(key, Branch(sites.site_of(frame), taint))
        if not self._forces or self.forced.count(key) >= (
            _MOST_FORCED if taint.use is Use.COUNT else 1
        ):
            return value
        self.forced.append(key)
        return not value


class PythonReads(TorchFunctionMode):
    """Tells the observer of the ways out of a tensor that go through no operator."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("tolist", "numpy", "__array__") and (taint := self._observer.taint_of(args[0])):
            self._observer.read(taint, None)
        classes = args[1] if name == "one_hot" and len(args) > 1 else kwargs.get("num_classes", -1)
        self._observer.is_validating = name == "one_hot" and classes != -1
        return func(*args, **torch_losses.restore_weight(kwargs) if name == "l1_loss" else kwargs)


def _combine(
    operator: Operator, args: Any, inputs: list[Tensor], taints: list[Taint | None], result: Tensor
) -> Taint | None:
    """The taint of a result, from those of its inputs."""
    found = [(tensor, taint) for tensor, taint in zip(inputs, taints, strict=True) if taint]
    if operator.name in operators.INDEXING and taints[0] is None:
        found = [(tensor, taint) for tensor, taint in found if taint.use is not Use.COUNT]
    if not found:
        return None
    uses = {taint.use for _, taint in found}
    first = next((taint for _, taint in found if taint.use is Use.NONE), found[0][1])
    if uses == {Use.COUNT} and not result.is_floating_point():
        is_copy = operator.name in ("to_copy", "clone", "copy")
        return first if is_copy else first._replace(cautious=None)
    has_grown = result.numel() > sum(tensor.numel() for tensor, _ in found)
    if has_grown and result.is_floating_point() and operator.name not in ("stack", "cat"):
        raise first.fault()  # It has reached every row, so there is no need to go on.
    is_linear = uses == {Use.SUM} and operator.name in operators.LINEAR
    if operator.name in ("mul", "div"):
        is_linear &= sum(map(bool, taints)) == 1 and (operator.name == "mul" or bool(taints[0]))
    if not is_linear or not result.is_floating_point():
        return first._replace(use=Use.NONE)
    return first._replace(
        is_mean=any(taint.is_mean for _, taint in found) or _has_offset(operator, args, found),
        is_sum=any(taint.is_sum for _, taint in found),
        is_selected=any(taint.is_selected for _, taint in found),
        is_over_elements=any(taint.is_over_elements for _, taint in found),
    )


def _has_offset(operator: Operator, args: Any, tainted: list[tuple[Tensor, Taint]]) -> bool:
    """Whether something is added that is no sum over rows, such as a penalty on the weights."""
    terms = args[0] if operator.name in ("stack", "cat") else args[:2]
    others = [term for term in terms if all(term is not tensor for tensor, _ in tainted)]
    return operator.name in ("add", "sub", "rsub", "stack", "cat") and any(
        term.any() if isinstance(term, Tensor) else term for term in others
    )


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """An operator's tensors, each as often as it is given."""
    items = (v if isinstance(v, list | tuple) else (v,) for v in values)
    return [item for each in items for item in each if isinstance(item, Tensor)]


def _device_of(args: Any, kwargs: dict[str, Any]) -> torch.device:
    devices = (tensor.device for tensor in _tensors_in(args))
    return kwargs.get("device") or next(devices, torch.device("cpu"))


def _selects(operator: Operator, inputs: list[Tensor]) -> bool:
    if operator.name == "index":
        return any(tensor.dtype == torch.bool for tensor in inputs[1:])
    return operator.name in operators.DYNAMIC


def _key(frame: FrameType, operator: Operator) -> Hashable:
    # One call may choose between mm and addmm by the number of rows.
    return (
        frame.f_code,
        frame.f_lasti,
        "mm" if operator.name in operators.PRODUCTS else operator.name,
    )


def _here() -> Site:
    return sites.site_of(sites.model_frame())


def _process_settings() -> tuple[Any, ...]:
    """What a ``with`` block may change for all threads, which would then undo each other's."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    return torch_compat.kernel_choices(), deterministic, id(warnings.filters)
