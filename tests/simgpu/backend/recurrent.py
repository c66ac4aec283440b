"""Recurrent layers: the fused cells that torch expects of a GPU, and cuDNN's kind of dropout."""

import functools
from typing import Any

import torch
from torch import Tensor

_kernels = torch.library.Library("aten", "IMPL")


def register() -> None:
    # Registered for autograd's key too, so that it differentiates the operators inside.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _kernels.impl("_thnn_fused_gru_cell", _gru_cell, key)
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            operator = getattr(torch.ops.aten, name).input
            _kernels.impl(operator, functools.partial(_layers, operator), key)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = (
        _biased(from_input, input_bias).chunk(3, 1),
        _biased(from_hidden, hidden_bias).chunk(3, 1),
    )
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    return (x[2] + reset * h[2]).tanh().lerp(hidden, keep), keep


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _layers(operator: Any, x: Tensor, *args: Any) -> Any:
    """As in cuDNN, dropout has a state of its own, seeded anew only after the generator is set."""
    # Not `decompose`, which prefers a Python kernel that leaves the dropout out.
    run = functools.partial(operator._op_dk, torch.DispatchKey.CompositeImplicitAutograd)
    dropout, training = args[4:6]
    if not (dropout and training):
        return run(x, *args)
    index, states = x.device.index, torch.sim.rnn_states
    generator = torch.sim.default_generators[index]
    if index not in states:
        seed = x.new_empty((), dtype=torch.int64).random_().item()
        states[index] = torch.Generator().manual_seed(seed).get_state()
    outer = generator.get_state()
    generator.set_state(states[index])
    try:
        return run(x, *args)
    finally:
        states[index] = generator.get_state()
        generator.set_state(outer)
