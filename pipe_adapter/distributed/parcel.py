"""Turn any value that passes between layers into one run of bytes, and back.

::

    | size | header's size | header: pickled values, tensors' forms | tensor | tensor | ...

Each parcel describes itself, so shapes, types and structure may change with every micro-batch.
"""

import io
import pickle
import struct
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import storage_id
from pipe_adapter.batch.microbatch import Dims

PREFIX = struct.Struct("<qq")
_ALIGNMENT = 64


class Form(NamedTuple):
    """All about a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool
    requires_grad: bool
    aliased: bool
    """It shares memory with another tensor, and will no longer on arrival."""
    dims: tuple[int | None, ...]
    """Where its batch is, if it is a NoChunk or Chunk input; otherwise empty."""

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def view(self, data: Tensor, start: int) -> Tensor:
        values = data[start : start + self.size].view(self.dtype)
        return values.as_strided(self.shape, self.strides)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.found: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        return self.found.setdefault(id(value), (len(self.found), value))[0]


class _Unpickler(pickle.Unpickler):
    def __init__(self, body: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(body))
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]


class Parcel:
    """``value``, ready to be written. ``aliased`` are tensors that lost their alias earlier."""

    def __init__(self, value: Any, dims: Dims | None = None, aliased: Any = ()) -> None:
        body = io.BytesIO()
        pickler = _Pickler(body)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"A value cannot go to another process, because it cannot be pickled: {error}.\n"
                "Define its class at the top of a module, or choose a balance that keeps it "
                "within a stage."
            ) from error
        self.tensors = [_sendable(tensor) for _, tensor in pickler.found.values()]
        uses = Counter(map(storage_id, [*self.tensors, *aliased]))
        self._forms = [_form(t, uses[storage_id(t)] > 1, dims or {}) for t in self.tensors]
        self._header = pickle.dumps(([tuple(form) for form in self._forms], body.getvalue()))
        *self._starts, self.size = _starts(len(self._header), self._forms)

    @torch.no_grad()
    def write(self, data: Tensor) -> Tensor:
        """Fill the start of ``data``, a tensor of bytes, and return it."""
        write_bytes(data, PREFIX.pack(self.size, len(self._header)) + self._header)
        for tensor, form, start in zip(self.tensors, self._forms, self._starts, strict=True):
            form.view(data, start).copy_(tensor)
        return data


def unpack(data: Tensor, take: Callable[[Tensor, Form], Tensor]) -> Any:
    """The value in ``data``. ``take`` turns each view into ``data`` into a tensor of its own."""
    _, length = PREFIX.unpack(read_bytes(data, 0, PREFIX.size))
    described, body = pickle.loads(read_bytes(data, PREFIX.size, length))
    forms = [Form(*fields) for fields in described]
    starts = _starts(length, forms)
    tensors = [take(form.view(data, at), form) for form, at in zip(forms, starts, strict=False)]
    return _Unpickler(body, tensors).load()


def copied(view: Tensor, form: Form, device: torch.device) -> Tensor:
    """A copy on the receiver's ``device``, unless the sender kept the tensor on the CPU."""
    return view.to("cpu" if form.on_cpu else device, copy=True)


def write_bytes(data: Tensor, content: bytes) -> None:
    data[: len(content)].copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))


def read_bytes(data: Tensor, start: int, length: int) -> bytearray:
    content = bytearray(length)
    torch.frombuffer(content, dtype=torch.uint8).copy_(data[start : start + length])
    return content


def _sendable(tensor: Tensor) -> Tensor:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise TypeError(
            f"Only dense tensors can go to another process, and this {type(tensor).__name__} is "
            "sparse, nested, quantized, without values or a subclass.\n"
            "Make it a plain dense tensor, or choose a balance that keeps it within a stage."
        )
    return tensor


def _form(tensor: Tensor, aliased: bool, dims: Dims) -> Form:
    # The strides of a copy: a transposed or channels-last tensor stays so, and gaps close.
    strides = (tensor if tensor.is_contiguous() else torch.empty_like(tensor)).stride()
    marked = (dims[id(tensor)],) if id(tensor) in dims else ()
    shape, tracked = tuple(tensor.shape), tensor.requires_grad
    return Form(shape, strides, tensor.dtype, tensor.is_cpu, tracked, aliased, marked)


def _starts(header: int, forms: list[Form]) -> list[int]:
    """Where each tensor starts, and where the last one ends."""
    starts = [0]
    for size in (PREFIX.size + header, *(form.size for form in forms)):
        starts.append(starts[-1] + -(-size // _ALIGNMENT) * _ALIGNMENT)
    return starts[1:]
