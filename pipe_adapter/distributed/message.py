"""Take any value apart for another process, and put it together there.

The *payload* is the bytes of the value's tensors that are on the rank's device, and stays on that
device. The *header* is all the rest, and goes over gloo. So a rank can queue its work on a value
before its GPU has received it, and shapes and types may change with every micro-batch.
"""

import io
import pickle
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import storage_id
from pipe_adapter.batch.microbatch import Dims

_ALIGNMENT = 64


class TensorSpec(NamedTuple):
    """All about a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    in_header: bool
    """It is on the CPU though the rank has a GPU, and arrives so."""
    offset: int
    requires_grad: bool
    aliased: bool
    """It shares memory with another tensor, and will no longer on arrival."""
    dims: tuple[int | None, ...]
    """Where its batch is, if it is a NoChunk or Chunk input; otherwise empty."""

    def view(self, data: Tensor) -> Tensor:
        size = torch.Size(self.shape).numel() * self.dtype.itemsize
        values = data[self.offset : self.offset + size].view(self.dtype)
        return values.as_strided(self.shape, self.strides)


class Header(NamedTuple):
    pickled: bytes
    """The value, with a number in the place of each tensor."""
    specs: list[TensorSpec]
    cpu_data: bytearray
    payload_size: int


class Message:
    """``value``, ready to be sent. ``aliased`` are tensors that lost their alias earlier."""

    def __init__(
        self,
        value: Any,
        device: torch.device,
        dims: Dims | None = None,
        aliased: Iterable[Tensor] = (),
    ) -> None:
        pickled, self.tensors = _pickle(value)
        self._device = device
        uses = Counter(map(storage_id, [*self.tensors, *aliased]))
        specs, sizes = [], {False: 0, True: _ALIGNMENT}  # torch takes no empty buffer.
        for tensor in self.tensors:
            in_header = tensor.is_cpu and device.type != "cpu"
            # The strides of a copy: a transposed or channels-last tensor stays so, and gaps close.
            dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor)
            specs.append(
                TensorSpec(
                    tuple(tensor.shape),
                    dense.stride(),
                    tensor.dtype,
                    in_header,
                    sizes[in_header],
                    tensor.requires_grad,
                    uses[storage_id(tensor)] > 1,
                    (dims[id(tensor)],) if dims and id(tensor) in dims else (),
                )
            )
            sizes[in_header] += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.header = Header(pickled, specs, bytearray(sizes[True]), sizes[False])
        self._write(_cpu_data(self.header), in_header=True)

    def payload(self, size: int | None = None) -> Tensor:
        """The payload in a new tensor, which is ``size`` bytes long if that is given."""
        size = self.header.payload_size if size is None else size
        data = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._write(data, in_header=False)

    @torch.no_grad()
    def _write(self, data: Tensor, *, in_header: bool) -> Tensor:
        for tensor, spec in zip(self.tensors, self.header.specs, strict=True):
            if spec.in_header == in_header:
                spec.view(data).copy_(tensor)
        return data


Take = Callable[[Tensor, TensorSpec], Tensor]
"""Turns a view of the bytes that arrived into a tensor of its own."""


def copied(view: Tensor, spec: TensorSpec) -> Tensor:
    return view.clone()


def unpack(header: Header, payload: Tensor, take: Take = copied) -> Any:
    """The value that was sent."""
    data = {False: payload, True: _cpu_data(header)}
    tensors = [take(spec.view(data[spec.in_header]), spec) for spec in header.specs]
    return _TensorlessUnpickler(header.pickled, tensors).load()


def _cpu_data(header: Header) -> Tensor:
    return torch.frombuffer(header.cpu_data, dtype=torch.uint8)


def _pickle(value: Any) -> tuple[bytes, list[Tensor]]:
    file = io.BytesIO()
    pickler = _TensorlessPickler(file)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"A value cannot go to another process, because it cannot be pickled: {error}.\n"
            "Define its class at the top of a module, or choose a balance that keeps it "
            "within a stage."
        ) from error
    return file.getvalue(), [_sendable(tensor) for _, tensor in pickler.found.values()]


class _TensorlessPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.found: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        return self.found.setdefault(id(value), (len(self.found), value))[0]


class _TensorlessUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]


def _sendable(tensor: Tensor) -> Tensor:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise TypeError(
            f"Only dense tensors can go to another process, and this {type(tensor).__name__} is "
            "sparse, nested, quantized, without values or a subclass.\n"
            "Make it a plain dense tensor, or choose a balance that keeps it within a stage."
        )
    return tensor
