import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import NotSplitWarning, explain, trace, train_step
from tests.exact import harness
from tests.exact.harness import WIDTH, Chain, around, batch, dense, front_ends
from tests.support import needs_torch


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@front_ends
def test_the_reason_names_the_class_the_module_and_the_line(wrap):
    model, x = wrap(around(Centred())), batch()[0]
    with pytest.warns(NotSplitWarning, match="one stage at a time(.|\n)*exact=False") as caught:
        model(x), model(x), model(x[:5])
    assert [warning.filename for warning in caught] == [__file__]
    found, line = explain(model), Centred.forward.__code__.co_firstlineno + 1
    assert (found.chunks, found.split) == (1, [])
    assert found.reason.endswith(f"1' (test_explain.py:{line}) mixes rows in mean")
    assert found.reason.startswith("Centred '")
    assert "2 on cpu:0, 2 on cpu:1" in str(found) and found.reason in str(found)


@front_ends
def test_a_step_that_holds_all_microbatches_warns(wrap):
    model, (x, y) = wrap(around(torch.sin)), batch()
    with pytest.warns(NotSplitWarning, match="holds the activations of all micro-batches"):
        train_step(model, x, target=y, loss_fn=lambda o, t: F.mse_loss(o, t).sqrt())
    assert (explain(model).chunks, explain(model).split) == (4, [""])


@front_ends
@pytest.mark.parametrize("options", [{"devices": ["cpu"] * 2}, {"chunks": 1}])
def test_no_warning_where_nothing_would_overlap(options, wrap):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        wrap(around(Centred()), **options)(batch()[0])


@front_ends
def test_a_trace_leaves_the_check_out(wrap):
    model = wrap(around(torch.sin))
    with trace(model) as timeline:
        model(batch()[0])
    assert len(timeline.spans) == 8


def test_misuse():
    with pytest.raises(RuntimeError, match="nothing to explain yet"):
        explain(harness.as_pipe(around(torch.sin)))
    with pytest.raises(TypeError, match="apply_pipeline"):
        explain(nn.Linear(WIDTH, WIDTH))


class WithHiddenStates(Chain):
    def forward(self, x):
        hidden = [x := layer(x) for layer in self.layers]
        return {"loss": x.square().mean(), "hidden": hidden}


@needs_torch(2, 10)
@pytest.mark.parametrize("how", ["retain_grad", "hook", "grad"])
def test_returned_tensors_stay_in_the_graph(how):
    def gradients(model):
        output = model(batch()[0])
        first, second = hidden = output["hidden"][:2]
        loss = output["loss"] + second.sin().sum()
        if how == "grad":
            return torch.autograd.grad(loss, [*hidden, *model.parameters()])
        if how == "hook":
            second.register_hook(lambda gradient: gradient / gradient.norm())
        first.retain_grad()
        loss.backward()
        return [first.grad, *(parameter.grad for parameter in model.parameters())]

    def build():
        torch.manual_seed(0)
        return WithHiddenStates(*(dense() for _ in range(4)))

    model = harness.pipelined(build())
    assert_close(gradients(model), gradients(build()))
    assert harness.is_split(explain(model))
