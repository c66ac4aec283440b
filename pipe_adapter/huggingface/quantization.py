"""The weights of bitsandbytes: their parts, and stand-ins with which to plan its linear layers.

Its own layers keep their scales outside their parameters, and the 8-bit one cannot run on meta
tensors. A stand-in holds as many bytes and keeps the same for backward, and needs no bitsandbytes.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter import huggingface
from pipe_adapter.huggingface.empty import base_keys

_FLOAT = 4  # The bytes in a scale, or in an entry of a table of values.


def is_4bit(weight: Tensor) -> bool:
    return isinstance(weight, getattr(sys.modules.get("bitsandbytes.nn"), "Params4bit", ()))


def obstacle_to_copying(weight: Any) -> str | None:
    """Why a GPU could not use a plain copy of this 4-bit weight, and what to do."""
    if weight.quant_state is None:
        return "which is not quantized yet.\nLoad the model with device_map='cpu'."
    if getattr(weight.quant_state, "packing_format_for_cpu", False):
        return "which a call on the CPU has repacked.\nCall apply_pipeline on a model just loaded."
    return None


def scales_of(weight: Any) -> list[Tensor]:
    """The tensors beside a 4-bit weight that grow with its size. Any other weight has none."""
    if not is_4bit(weight):
        return []
    state = weight.quant_state
    return [state.absmax, state.state2.absmax] if state.nested else [state.absmax]


def move_tables(weight: Any, device: torch.device) -> None:
    """Move the few other values that decode a 4-bit weight, if it is one."""
    if is_4bit(weight):
        state = weight.quant_state
        state.code = state.code.to(device)
        if state.nested:
            state.offset, state.state2.code = state.offset.to(device), state.state2.code.to(device)


class Quantization(NamedTuple):
    """How bitsandbytes stores a weight, and which layers it leaves alone."""

    bits: int
    double: bool = False
    """Whether the scales of a 4-bit weight are quantized too."""
    block_size: int = 64
    compute_dtype: torch.dtype | None = None
    """That of a 4-bit layer's product. None is its input's."""
    skipped: tuple[str, ...] | None = None
    """Patterns of modules' names. None is transformers' choice: the head and tied weights."""

    def size(self, outputs: int, inputs: int) -> int:
        """The bytes that a layer holds for a weight of this shape."""
        elements = outputs * inputs
        if self.bits == 8:
            return elements + _FLOAT * outputs
        blocks = -(-elements // self.block_size)
        # Double quantization leaves a byte for each scale. It adds a scale for each 256 of those,
        # a table of 256 values and an offset.
        scales = blocks + _FLOAT * (-(-blocks // 256) + 256 + 1) if self.double else _FLOAT * blocks
        return -(-elements // 2) + scales + _FLOAT * 16


QUANTIZATIONS = {
    "8bit": Quantization(8),
    "4bit": Quantization(4),
    "4bit-double": Quantization(4, double=True),
}


def parse_quantization(value: Any) -> Quantization:
    """Read one of :data:`QUANTIZATIONS`, or a ``BitsAndBytesConfig`` or its dict."""
    if isinstance(value, str) and value.lower() in QUANTIZATIONS:
        return QUANTIZATIONS[value.lower()]
    if (found := bitsandbytes_settings(value)) is None:
        raise ValueError(
            f"quantization must be one of {', '.join(map(repr, QUANTIZATIONS))}, or a "
            f"BitsAndBytesConfig with load_in_4bit or load_in_8bit, but it is {value!r}."
        )
    return found


def bitsandbytes_settings(config: Any) -> Quantization | None:
    """What a quantization config of transformers asks of bitsandbytes; None for other methods."""
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        return None
    for key in ("load_in_4bit", "load_in_8bit", "bnb_4bit_use_double_quant"):
        if not isinstance(settings.get(key, False), bool):
            raise ValueError(f"{key} must be true or false, but it is {settings[key]!r}.")
    skipped = settings.get("llm_int8_skip_modules")
    skipped = None if skipped is None else tuple(skipped)
    if settings.get("load_in_4bit"):
        name = str(settings.get("bnb_4bit_compute_dtype") or "float32")
        dtype = vars(torch).get(name.removeprefix("torch."))
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"bnb_4bit_compute_dtype is {name!r}. Use one such as 'bfloat16'.")
        double = settings.get("bnb_4bit_use_double_quant", False)
        return Quantization(4, double, compute_dtype=dtype, skipped=skipped)
    if settings.get("load_in_8bit"):
        _refuse_fp16_weights(settings.get("llm_int8_has_fp16_weight"))
        return Quantization(8, skipped=skipped)
    return None


@contextmanager
def quantized(model: nn.Module, quantization: Any = None) -> Iterator[None]:
    """Put stand-ins in the place of the layers that are quantized, or are to be, for a while.

    Args:
        model: If it has layers of bitsandbytes, those alone are replaced.
        quantization: For a plain model, what :func:`parse_quantization` takes. None follows the
            model's ``config.quantization_config``, if that is for bitsandbytes.
    """
    wanted = None if quantization is None else parse_quantization(quantization)
    if not isinstance(model, nn.Module):  # The profiler refuses it.
        yield
        return
    layers = dict(_bitsandbytes_layers(model))
    if layers and wanted:
        raise ValueError("The model is quantized already. Leave quantization out.")
    config = getattr(huggingface.base_model(model), "config", None)
    wanted = wanted or bitsandbytes_settings(getattr(config, "quantization_config", None))
    if wanted and not layers:
        layers = dict.fromkeys(_layers_to_quantize(model, wanted), wanted)
    stand_ins = {layer: QuantizedLinear(layer, settings) for layer, settings in layers.items()}
    with ExitStack() as undo:
        for path, layer in list(model.named_modules(remove_duplicate=False)):
            if path and layer in stand_ins:
                parent, _, name = path.rpartition(".")
                undo.callback(setattr, model.get_submodule(parent), name, layer)
                setattr(model.get_submodule(parent), name, stand_ins[layer])
        yield


class QuantizedLinear(nn.Module):
    """Stands for ``layer`` once it is quantized. Its ``weight`` has the scales' bytes too."""

    def __init__(self, layer: Any, settings: Quantization) -> None:
        super().__init__()
        self.in_features, self.out_features = (
            layer.weight.shape if _is_conv1d(layer) else (layer.in_features, layer.out_features)
        )
        self.bits, self.compute_dtype = settings.bits, settings.compute_dtype
        size = settings.size(self.out_features, self.in_features)
        dtype = torch.int8 if settings.bits == 8 else torch.uint8
        self.weight = nn.Parameter(torch.empty(size, dtype=dtype, device="meta"), False)
        vars(self.weight)["packing"] = Packing(self.bits, self.out_features * self.in_features)
        self.bias, self.training = layer.bias, layer.training

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.compute_dtype or x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        output = _QuantizedProduct.apply(x.to(dtype), bias, self.out_features, self.bits)
        return output if self.bits == 8 else output.to(x.dtype)


class Packing(NamedTuple):
    """What a stand-in's weight stands for."""

    bits: int
    elements: int


def element_count(parameter: Tensor) -> int:
    """The number of weights in ``parameter``, however they are packed."""
    packing = vars(parameter).get("packing")
    return packing.elements if isinstance(packing, Packing) else parameter.numel()


def weight_dtypes(model: nn.Module) -> tuple[str, ...]:
    """The names of the parameters' dtypes, such as ``"4-bit"``, with the commonest first."""
    counts: Counter[str] = Counter()
    for parameter in model.parameters():
        packing = vars(parameter).get("packing")
        name = f"{packing.bits}-bit" if isinstance(packing, Packing) else str(parameter.dtype)
        counts[name.removeprefix("torch.")] += element_count(parameter)
    return tuple(name for name, _ in counts.most_common())


class _QuantizedProduct(torch.autograd.Function):
    """Forward and backward each dequantize the weight, and neither keeps the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, outputs: int, bits: int) -> Tensor:
        ctx.weight_shape = outputs, x.shape[-1]
        output = nn.functional.linear(x, x.new_zeros(ctx.weight_shape), bias)
        if bits == 8:
            torch.empty_like(output, dtype=torch.int32)  # The sums, before they are scaled.
            # bitsandbytes keeps the input in this way, in which recomputation cannot free it.
            ctx.input = x if ctx.needs_input_grad[0] else None
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for_input, for_bias = ctx.needs_input_grad[:2]
        return (
            gradient @ gradient.new_zeros(ctx.weight_shape) if for_input else None,
            gradient.reshape(-1, gradient.shape[-1]).sum(0) if for_bias else None,
            None,
            None,
        )


def _bitsandbytes_layers(model: nn.Module) -> Iterator[tuple[nn.Module, Quantization]]:
    library = sys.modules.get("bitsandbytes.nn")
    for layer in model.modules() if library else ():
        real: Any = layer
        if isinstance(layer, getattr(library, "Linear8bitLt", ())):
            _refuse_fp16_weights(real.state.has_fp16_weights)
            yield layer, Quantization(8)
        elif isinstance(layer, getattr(library, "Linear4bit", ())):
            state = real.weight.quant_state  # None until the weight has been on a real device.
            double = real.weight.compress_statistics if state is None else state.nested
            yield layer, Quantization(4, double, real.weight.blocksize, real.compute_dtype)


def _layers_to_quantize(model: nn.Module, settings: Quantization) -> list[nn.Module]:
    """The linear layers that transformers would replace. peft's adapters stay as they are."""
    adapters = {
        id(parameter)
        for module in model.modules()
        for name in getattr(module, "adapter_layer_names", ())
        if isinstance(part := getattr(module, name, None), nn.Module)
        for parameter in part.parameters()
    }
    parameters = list(model.named_parameters(remove_duplicate=False))
    users = Counter(parameter for _, parameter in parameters)
    names = base_keys(model, (name for name, tensor in parameters if id(tensor) not in adapters))
    linear = {
        names[f"{path}.weight"].removesuffix(".weight"): layer
        for path, layer in model.named_modules()
        if f"{path}.weight" in names and (type(layer) is nn.Linear or _is_conv1d(layer))
    }
    skipped = list(settings.skipped or ())
    base = huggingface.base_model(model)
    if settings.skipped is None:
        head = huggingface.output_embeddings(model)
        head_layers = set(head.modules()) if head is not None else set()
        skipped += [name for name, layer in linear.items() if layer in head_layers]
        linear = {name: layer for name, layer in linear.items() if users[layer.weight] == 1}
        if huggingface.is_pretrained(base):  # Such as a classifier's head, if it has no bias.
            skipped.append(list(names.values())[-1].removesuffix(".weight"))
    skipped += getattr(base, "_keep_in_fp32_modules", None) or ()
    if skipped:
        from transformers.quantizers.quantizers_utils import should_convert_module

        linear = {name: m for name, m in linear.items() if should_convert_module(name, skipped)}
    if not linear:
        raise ValueError("The model has no nn.Linear to quantize. Plan it with plain weights.")
    return list(linear.values())


def _is_conv1d(layer: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return isinstance(layer, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def _refuse_fp16_weights(has_fp16_weights: Any) -> None:
    if has_fp16_weights:
        raise ValueError(
            "8-bit layers with has_fp16_weights keep their 16-bit weights as well, which plan "
            "does not count.\nBuild the model without that setting."
        )
