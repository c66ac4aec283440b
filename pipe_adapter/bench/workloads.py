"""The models that can be benchmarked, each with its data and its loss. One entry adds a model."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipe_adapter.bench import models, waiting
from pipe_adapter.schedules import StageTimes


@dataclass(frozen=True)
class Workload:
    build: Callable[..., nn.Module]  # Its arguments are sizes that the user may set.
    data: Callable[[int, Any], tuple[Tensor, Tensor]]  # From the batch size and the sizes.
    loss: Callable[[Tensor, Tensor], Tensor] | None  # None if the model takes `labels` itself.
    batch: int
    sizes: Mapping[str, Any] = field(default_factory=dict)  # Sizes of the data; other defaults.
    zeroed: tuple[str, ...] = ()  # Sizes that are 0 while the rivals' numbers are compared.
    batch_norm: bool = False
    layer_ms: Callable[[Any], StageTimes] | None = None  # Known only if layers just wait.
    sequential: bool = True  # Otherwise a balance counts its blocks.

    def default_sizes(self) -> dict[str, Any]:
        arguments = inspect.signature(self.build).parameters
        return {k: v.default for k, v in arguments.items() if k != "skip"} | dict(self.sizes)

    def make_model(self, sizes: Mapping[str, Any], skip: ModuleType | None = None) -> Any:
        """Build the model, with the same weights in every process."""
        offered = {**sizes, "skip": skip}
        torch.manual_seed(0)
        return self.build(**{k: offered[k] for k in inspect.signature(self.build).parameters})

    def make_data(self, batch: int, sizes: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """Draw an input and a target, the same in every process."""
        torch.manual_seed(1)
        return self.data(batch, SimpleNamespace(**sizes))

    def loss_of(self, call: Callable[..., Any], x: Tensor, target: Tensor) -> Tensor:
        return self.loss(call(x), target) if self.loss else call(x, labels=target).loss

    def step_keywords(self, target: Tensor) -> dict[str, Any]:
        """What makes ``train_step`` compute :meth:`loss_of`."""
        return {"target": target, "loss_fn": self.loss} if self.loss else {"labels": target}


def _vectors(*shape: int) -> tuple[Tensor, Tensor]:
    return torch.randn(shape), torch.randn(shape)


def _tokens(vocab: int, *shape: int) -> tuple[Tensor, Tensor]:
    return torch.randint(vocab, shape), torch.randint(vocab, shape)


def _images(batch: int, size: int, classes: int, *labels: int) -> tuple[Tensor, Tensor]:
    return torch.randn(batch, 3, size, size), torch.randint(classes, (batch, *labels))


def _token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


WORKLOADS = {
    "transformer": Workload(
        models.transformer,
        lambda batch, s: _tokens(s.vocab, batch, s.length),
        _token_loss,
        batch=32,
        zeroed=("dropout",),
    ),
    "encoder": Workload(
        models.encoder,
        lambda batch, s: _vectors(batch, s.length, s.width),
        F.mse_loss,
        batch=32,
        sizes={"length": 64},
        zeroed=("dropout",),
    ),
    "llama": Workload(
        models.llama,
        lambda batch, s: _tokens(s.vocab, batch, s.length),
        None,
        batch=32,
        sizes={"length": 32},
        sequential=False,
    ),
    "resnet": Workload(
        models.resnet,
        lambda batch, s: _images(batch, s.image, s.classes),
        F.cross_entropy,
        batch=16,
        sizes={"image": 64},
        batch_norm=True,
    ),
    "unet": Workload(
        models.unet,
        lambda batch, s: _images(batch, s.image, s.classes, s.image, s.image),
        F.cross_entropy,
        batch=16,
        sizes={"image": 64},
        batch_norm=True,
    ),
    "mlp": Workload(models.mlp, lambda batch, s: _vectors(batch, s.width), F.mse_loss, batch=32),
    "custom": Workload(
        models.custom, lambda batch, s: _vectors(batch, s.width), F.mse_loss, batch=32
    ),
    "waiting": Workload(
        waiting.waiting,
        lambda batch, s: _vectors(batch, 1),
        F.mse_loss,
        batch=32,
        zeroed=("forward_ms", "backward_ms"),
        layer_ms=lambda s: StageTimes(s["forward_ms"], s["backward_ms"]),
    ),
    "waiting-split": Workload(
        waiting.waiting_split,
        lambda batch, s: _vectors(batch, 1),
        F.mse_loss,
        batch=32,
        zeroed=("ms",),
        layer_ms=lambda s: StageTimes(s["ms"], s["ms"], s["ms"]),
    ),
}
