"""Models that are no ``nn.Sequential``, on real processes, against the plain model."""

import copy
import random
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pipe_adapter import DistributedPipe, NotSplitWarning, apply_pipeline
from pipe_adapter.blocks.replay.model import ReplayStage
from tests.distributed.models import assert_same_gradients, batch
from tests.distributed.ranks import on_ranks

COLLECTED = []


class Block(nn.Module):
    """Calls ``function(self, *arguments)``, where ``self.f`` is a small layer."""

    def __init__(self, function=None):
        super().__init__()
        self.f = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.function = function or (lambda self, x: self.f(x))

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Net(nn.Module):
    """Calls ``function(self, *arguments)``. The keywords are set after the blocks."""

    def __init__(self, function, block=None, count=3, **attributes):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Block(block) for _ in range(count))
        self.head = nn.Linear(4, 4)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def chain(self, x, *extra):
    x = self.stem(x)
    for block in self.blocks:
        x = block(x, *extra)
    return self.head(x)


def outer_residuals(self, x):
    for block in self.blocks:
        x = x + block.forward(x) * x.shape[0] / len(x)
    return self.head(x)


def dense_skips(self, x):
    seen = [x]
    for block in self.blocks:
        seen.append(block(sum(seen)))
    return torch.stack(seen).mean(0)


def in_place(self, x):
    total, columns = torch.zeros_like(x), torch.zeros(len(x), 4)
    for index, block in enumerate(self.blocks):
        x = block(x).clone()
        x[:, 0] = 1
        x.unsqueeze_(0)
        x = x[0]
        total += x
        columns[:, index] += x.sum(1)
    return total + columns


def weights_read_directly(self, x):
    x = chain(self, (x * self.scale).to(self.head.weight.device, self.head.weight.dtype))
    penalty = sum(parameter.square().sum() for parameter in self.parameters())
    return F.linear(x, self.stem.weight) * self.scale + penalty / 100


def late_modules_first(self, x):
    return self.tail_norm(chain(self, self.embedding_norm(x)))


def writes_its_input(self, x):
    return self.f(x.relu_())


def pushes_and_pops(self, x, stack):
    x = self.f(x)
    if len(stack) < 2:
        stack.append(x)
        return x
    return x + stack.pop() * stack.pop()


def keeps_a_side_result(self, x):
    self.side = x.square()
    return self.f(x)


def adds_side_results(self, x):
    return chain(self, x) + sum(block.side for block in self.blocks)


def hooked(self, x):
    found = []
    hooks = [b.f[0].register_forward_hook(lambda m, a, y: found.append(y * 2)) for b in self.blocks]
    try:
        return chain(self, x) + sum(found)
    finally:
        for hook in hooks:
            hook.remove()


def checkpointed(self, x, reentrant=False):
    x = self.stem(x)
    for block in self.blocks:
        x = checkpoint(block, x, use_reentrant=reentrant)
    return self.head(x)


def clears_at_the_end(self, x):
    for block in self.blocks:
        self.seen.append(x := block(x + sum(self.seen)))
    self.seen.clear()
    return x


def stops_early(self, x):
    return self.blocks[0](x)


def earlier_view(self, x):
    total = torch.zeros(len(x), 4)
    view = total[:]
    total += self.blocks[0](x)
    return self.blocks[2](self.blocks[1](x)) + view


def in_each_ranks_order(self, x, function=torch.sin):
    """As a loop over a set would be, in processes that hash strings differently."""
    parts = {"a": self.stem(x), "b": self.stem(x) * 2}
    results = {key: function(parts[key]) for key in sorted(parts, reverse=dist.get_rank() > 0)}
    return chain(self, x) + results["a"]


RIGHT = {
    "a loop in another order on each rank": lambda: Net(in_each_ranks_order),
    "residuals outside the blocks": lambda: Net(outer_residuals),
    "every block feeds all later ones": lambda: Net(dense_skips),
    "writes in place between blocks": lambda: Net(in_place),
    "a view sees a later write": lambda: Net(earlier_view),
    "weights read directly": lambda: Net(weights_read_directly, scale=nn.Parameter(torch.rand(4))),
    "registered out of order": lambda: Net(
        late_modules_first, embedding_norm=nn.LayerNorm(4), tail_norm=nn.LayerNorm(4)
    ),
    "a block writes to its input": lambda: Net(
        chain, lambda self, x: writes_its_input(self, x) * 2
    ),
    "blocks share a list": lambda: Net(lambda s, x: chain(s, x, []), pushes_and_pops),
    "a block leaves a tensor on itself": lambda: Net(adds_side_results, keeps_a_side_result),
    "a list on the model is cleared at the end": lambda: Net(clears_at_the_end, seen=[]),
    "hooks collect from inside blocks": lambda: Net(hooked),
    "checkpoints around blocks": lambda: Net(checkpointed),
    "later stages have nothing to do": lambda: Net(stops_early),
}
STATEFUL = ["a block leaves a tensor on itself"]


def compare(model, *, steps=(8, 5), is_split=True, **options):
    plain = copy.deepcopy(model)
    pipe = DistributedPipe(model, **{"chunks": 3, **options})
    for rows in steps:
        x, y = batch(rows)
        expected = F.mse_loss(plain(x), y)
        expected.backward()
        with warnings.catch_warnings():
            warnings.simplefilter("error" if is_split else "ignore", NotSplitWarning)
            assert_close(pipe.train_step(x, target=y, loss_fn=F.mse_loss), expected.detach())
            assert_same_gradients(pipe, plain)
            with torch.no_grad():
                assert_close(pipe(x), plain(x))
    return pipe


@pytest.mark.parametrize("checkpoint", ["never", "always"])
@pytest.mark.parametrize("name", RIGHT)
@on_ranks(3)
def test_a_forward_of_any_form_gives_the_plain_gradients(name, checkpoint):
    compare(RIGHT[name](), checkpoint=checkpoint, is_split=name not in STATEFUL)


@pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble"])
@on_ranks(3)
def test_a_rank_may_run_several_stages(schedule):
    for model in (Net(adds_side_results, keeps_a_side_result, 6), Net(dense_skips, count=6)):
        compare(model, balance=[1] * 6, schedule=schedule, checkpoint="never", exact=False)


@on_ranks(3)
def test_the_v_schedule_with_borrowed_weights():
    model = Net(weights_read_directly, count=6, scale=nn.Parameter(torch.rand(4)))
    compare(model, balance=[1] * 6, schedule="zero_bubble_v", checkpoint="never")


@on_ranks(3)
def test_a_compiled_block():
    model = Net(outer_residuals)
    plain = copy.deepcopy(model)
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    x, _ = batch()
    assert_close(DistributedPipe(model, chunks=2)(x), plain(x))


@on_ranks(3)
def test_autocast_inference_mode_and_ranks_without_the_batch():
    model = Net(in_place)
    plain = copy.deepcopy(model)
    pipe = DistributedPipe(model, chunks=2)
    x, _ = batch()
    with torch.autocast("cpu"), torch.inference_mode():
        assert_close(pipe() if dist.get_rank() else pipe(x), plain(x))


@on_ranks(3)
def test_layer_seeds_give_the_dropout_of_one_process():
    def drops(self, x):
        for block in self.blocks:
            x = block(F.dropout(x, 0.2))
        return x

    model = Net(drops, lambda self, x: F.dropout(self.f(x), 0.2))
    alone = apply_pipeline(copy.deepcopy(model), devices=["cpu"], chunks=2, rng="layer")
    outputs, (x, _) = [], batch()
    for each in (alone, DistributedPipe(model, chunks=2, rng="layer")):
        torch.manual_seed(1)
        outputs.append(each(x))
    assert (outputs[0] == 0).any()
    assert_close(*outputs)


@on_ranks(3)
def test_a_loss_from_an_earlier_stage_is_taken_on_the_whole_batch():
    def supervised(self, x, labels):
        losses = [F.cross_entropy(x := block(x), labels) for block in self.blocks]
        return sum(losses)

    model = Net(supervised)
    plain = copy.deepcopy(model)
    pipe = DistributedPipe(model, chunks=2)
    x, labels = batch(7)[0], torch.randint(4, (7,))
    plain(x, labels).backward()
    with pytest.warns(NotSplitWarning, match="nll_loss"):
        pipe.train_step(x, labels=labels)
    assert_same_gradients(pipe, plain)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def double(inputs, outputs):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(1, outputs), nn.ReLU(inplace=True))

        self.downs = nn.ModuleList([double(1, 2), double(2, 4)])
        self.middle = double(4, 4)
        self.ups = nn.ModuleList([double(8, 2), double(4, 2)])
        self.pool = nn.MaxPool2d(2)
        self.out = nn.Conv2d(2, 1, 1)

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(down(x))
            x = self.pool(skips[-1])
        x = self.middle(x)
        for up in self.ups:
            x = up(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.out(x)


@on_ranks(3)
def test_a_u_net_whose_images_change_size():
    model = UNet()
    plain = copy.deepcopy(model)
    pipe = DistributedPipe(model, [1, 2, 1], chunks=2)
    for size in (8, 12):
        x, y = torch.randn(2, 4, 1, size, size)
        F.mse_loss(plain(x), y).backward()
        pipe.train_step(x, target=y, loss_fn=F.mse_loss)
        assert_same_gradients(pipe, plain)


@on_ranks(3)
def test_a_rank_keeps_its_own_weights_and_one_tensor_crosses_each_cut():
    pipe = DistributedPipe(Net(chain), chunks=2, exact=False)
    rank = dist.get_rank()
    modules = {name.rpartition(".")[0] for name in pipe.state_dict()}
    assert modules == {f"blocks.{rank}.f.0", *[["stem"], [], ["head"]][rank]}
    sent = []
    (stage,) = pipe.partitions
    assert isinstance(stage, ReplayStage)
    stage.register_forward_hook(lambda module, args, output: sent.append(output))
    x, y = batch()
    pipe.train_step(x, target=y, loss_fn=F.mse_loss)
    if rank < 2:
        assert {(len(each.tensors), len(each.lent)) for each in sent} == {(1, 0)}


@on_ranks(3)
def test_random_numbers_between_blocks_are_drawn_once():
    def noisy(self, x):
        noise, kept = torch.randn(x.shape), F.dropout(x, 0.5)
        first = self.blocks[0](x) * 0 + noise + kept
        return self.blocks[2](self.blocks[1](first)) * 0 + (noise + kept) - first, noise

    pipe = DistributedPipe(Net(noisy), chunks=2)
    difference, noise = pipe(batch()[0])
    assert noise.std() > 0.1
    assert_close(difference, torch.zeros(8, 4))


@on_ranks(3)
def test_a_rehearsal_leaves_no_trace():
    def counts(self, x):
        self.calls += 1
        return self.norm(self.f(x))

    model = Net(chain, counts)
    for block in model.blocks:
        block.norm, block.calls = nn.BatchNorm1d(4), 0
    plain = copy.deepcopy(model)
    pipe = DistributedPipe(model, chunks=1)
    x, y = batch()
    pipe.train_step(x, target=y, loss_fn=F.mse_loss)
    plain(x)
    for name, value in pipe.state_dict().items():
        assert_close(value, plain.state_dict()[name])
    assert model.blocks[dist.get_rank()].calls == 1


@on_ranks(3)
def test_a_branch_on_the_data_is_right_or_asks_for_the_call_again():
    def branches(self, x):
        first = self.stem(x)
        hidden = self.blocks[0](first * 2 if x[0, 0] > 0 else first)
        hidden = self.blocks[2](self.blocks[1](hidden))
        return hidden + first if x[0, 1] > 0 else hidden

    model = Net(branches)
    plain = copy.deepcopy(model)
    pipe = DistributedPipe(model)
    x = -torch.ones(2, 4)
    assert_close(pipe(x), plain(x))
    assert_close(pipe(-x), plain(-x))  # A new route, so all that the forward holds is sent.
    x[0, 1] = 1
    with pytest.raises(RuntimeError, match=r"needs a result of stem(.|\n)*Make the call again"):
        pipe(x)
    assert_close(pipe(x), plain(x))


def leaks(self, x):
    COLLECTED.append(self.f(x))
    return COLLECTED[-1]


def backwards(self, x):
    for block in reversed(self.blocks):
        x = block(x)
    return x


def remembers(self, x):
    output = chain(self, x if self.memory is None else x + self.memory)
    self.memory = output.detach().mean(0)
    return output


def remembers_each(self, x):
    x = x + sum(self.memories.values())
    for index, block in enumerate(self.blocks):
        x = block(x)
        self.memories[index] = x.detach().mean(0)
    return x


def takes_a_gradient(self, x):
    hidden = self.stem(x)
    return torch.autograd.grad(chain(self, hidden).sum(), hidden, create_graph=True)[0]


def appends_deep(self, x, state):
    state["seen"].append(x)
    return self.f(x)


def shared_list():
    model = Net(chain, lambda self, x: self.shared.append(x) or self.f(x), shared=[])
    for block in model.blocks:
        block.shared = model.shared
    return model


REFUSED = {
    "PYTHONHASHSEED=0": lambda: Net(partial(in_each_ranks_order, function=lambda x: x.sin() + 1)),
    "blocks.0 writes to the global COLLECTED": lambda: Net(chain, leaks),
    "blocks.1 is on stage 1, but it runs after blocks.2": lambda: Net(backwards),
    r"Pass placement=\{'head': 0\}": lambda: Net(lambda s, x: chain(s, s.head(x))),
    "an earlier call left in self.memory": lambda: Net(remembers, memory=None),
    "an earlier call left in memories": lambda: Net(remembers_each, memories={}),
    "takes a gradient itself": lambda: Net(takes_a_gradient),
    "writes to a list inside": lambda: Net(lambda s, x: chain(s, x, {"seen": []}), appends_deep),
    "blocks.0 writes to shared": shared_list,
    "Python's or numpy's generator": lambda: Net(lambda s, x: chain(s, x * random.random())),
    "use_reentrant=False": lambda: Net(partial(checkpointed, reentrant=True)),
}


@pytest.mark.parametrize("cause", REFUSED)
@on_ranks(3)
def test_what_replay_would_get_wrong_is_refused_on_every_rank(cause):
    pipe = DistributedPipe(REFUSED[cause](), chunks=2)
    x, y = batch()
    with pytest.raises(RuntimeError, match=rf"{cause}(.|\n)*apply_pipeline"):
        pipe.train_step(x, target=y, loss_fn=F.mse_loss)
    assert all(parameter.grad is None for parameter in pipe.parameters())


@on_ranks(3)
def test_the_fixes_that_refusals_name_work():
    compare(Net(backwards), blocks=["blocks.2", "blocks.1", "blocks.0"])
    compare(Net(lambda s, x: chain(s, s.head(x))), placement={"head": 0})
