import copy
import pickle
import re

import pytest
import torch
from torch import nn

from pipe_adapter import Chunk, NoChunk, Pipe, plan
from pipe_adapter._utils import torch_compat
from pipe_adapter.bench import models
from tests.planning.marks import needs_plan

FLOAT = 4


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def blocks(count=6, width=16):
    def block():
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    return nn.Sequential(*(block() for _ in range(count)))


def peaks(planned):
    return [stage.memory.peak for stage in planned.stages]


def test_old_torch_is_named(monkeypatch):
    monkeypatch.setattr(torch_compat, "TORCH_VERSION", min(torch_compat.TORCH_VERSION, (2, 2)))
    with pytest.raises(RuntimeError, match=r"needs torch 2\.3 or later"):
        plan(blocks(), torch.ones(4, 16), stages=2)


@needs_plan
class TestCosts:
    def test_flops_are_torchs(self):
        from torch.utils.flop_counter import FlopCounterMode

        model, x = models.unet(1, 4), torch.randn(2, 3, 8, 8)
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        layers = plan(model, x, stages=1).layers
        assert sum(layer.flops for layer in layers) == counter.get_total_flops()

    def test_fused_attention_and_recurrent_layers_have_flops(self):
        attention = Apply(lambda x: nn.functional.scaled_dot_product_attention(x, x, x))
        (layer,) = plan(nn.Sequential(attention), torch.ones(1, 2, 16, 8), stages=1).layers
        assert layer.flops == 2 * (2 * 2 * 16 * 16 * 8)
        lstm = nn.LSTM(8, 8, batch_first=True).requires_grad_(False)
        (layer,) = plan(nn.Sequential(lstm), torch.ones(1, 3, 8), stages=1).layers
        assert layer.flops == 3 * 2 * (2 * 8 * 32)
        assert torch.backends.mkldnn.enabled

    def test_views_and_in_place_results_count_once(self):
        model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(True), Apply(lambda x: x.view(-1, 2, 16)))
        model.extend([nn.Linear(16, 1), Apply(torch.sum)])
        (stage,) = plan(model, torch.ones(10, 8), stages=1).stages
        assert stage.memory.activations == 10 * (8 + 32) * FLOAT

    def test_a_tied_weight_is_copied_but_has_one_optimizer_state(self):
        model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(2)))
        model[1].weight, size = model[0].weight, 64 * FLOAT
        (whole,) = plan(model, torch.ones(2, 8), stages=1).stages
        assert (whole.parameter_count, whole.memory.parameters) == (64, size)
        kinds = [
            (stage.memory.parameters, stage.memory.gradients, stage.memory.optimizer)
            for stage in plan(model, torch.ones(2, 8), stages=2).stages
        ]
        assert kinds == [(size, size, 2 * size), (size, size, 0)]

    @pytest.mark.parametrize(
        ("name", "make"),
        [
            ("adam", torch.optim.Adam),
            ("adamw", torch.optim.AdamW),
            ("adagrad", torch.optim.Adagrad),
            ("rmsprop", torch.optim.RMSprop),
            ("sgd", lambda p: torch.optim.SGD(p, 0.1)),
            ("momentum", lambda p: torch.optim.SGD(p, 0.1, 0.9)),
        ],
    )
    def test_optimizer_state_follows_dtype_and_frozen_layers(self, name, make):
        model, x = blocks(2).double(), torch.ones(2, 16, dtype=torch.double)
        model[0].requires_grad_(False)
        (stage,) = plan(model, x, stages=1, optimizer=name).stages
        optimizer = make(model[1].parameters())
        model(x).sum().backward()
        optimizer.step()
        states = [t for state in optimizer.state.values() for t in state.values()]
        assert stage.memory.optimizer == sum(t.nbytes for t in states if getattr(t, "ndim", 0))
        assert stage.memory.gradients == sum(p.grad.nbytes for p in model[1].parameters())

    def test_skips_cross_cuts(self):
        layers = plan(models.unet(1, 4), torch.ones(1, 3, 8, 8), stages=1).layers
        full, half = 8 * 8 * FLOAT, 4 * 4 * FLOAT
        expected = [4 * full, 4 * full + 4 * half, 4 * full + 8 * half, 12 * full, 4 * full]
        assert [layer.crossing for layer in layers[:-1]] == expected

    def test_meta_real_and_measured_models_agree(self):
        model, tokens = models.transformer(1, 16, 2, 32, vocab=20), torch.zeros(4, 8).long()
        real = plan(model, tokens, stages=2, chunks=2)
        with torch.device("meta"), torch.no_grad():
            meta = copy.deepcopy(model).to("meta"), tokens.to("meta")
            assert plan(*meta, stages=2, chunks=2) == real
            assert plan(*meta, stages=2, chunks=2, measure=True).layers == real.layers
        with torch.inference_mode():
            assert plan(model.eval(), tokens.clone(), stages=2, chunks=2) == real
        assert pickle.loads(pickle.dumps(real)) == real

    def test_only_layers_that_are_alike_share_a_run(self):
        runs = []

        class Counted(nn.Module):
            def __init__(self, p=0.5, repeats=1):
                super().__init__()
                self.linear, self.dropout, self.repeats = nn.Linear(8, 8), nn.Dropout(p), [repeats]

            def forward(self, x):
                runs.append(1)
                for _ in range(self.repeats[0]):
                    x = self.dropout(self.linear(x))
                return x

        others = [Counted(p=0.0), Counted(repeats=2), Counted().eval()]
        others.append(Counted().requires_grad_(False))
        model = nn.Sequential(Counted(), Counted(), Counted(), *others)
        layers = plan(model, torch.ones(2, 8), stages=1).layers
        assert len(runs) == len(model) - 1  # The first differs: its input needs no gradient.
        assert layers == plan(model, torch.ones(2, 8), stages=1, measure=True).layers

    def test_keywords_reach_the_layers(self):
        model, x = models.encoder(2, 8, 2, 8), torch.ones(4, 6, 8)
        masks = {"src_mask": NoChunk(torch.ones(6, 6)), "src_key_padding_mask": torch.ones(4, 6)}
        plain, masked = (plan(model, x, stages=2, chunks=2, **kw) for kw in ({}, masks))
        assert all(a < b for a, b in zip(peaks(plain), peaks(masked), strict=True))
        with pytest.raises(TypeError, match="No layer takes the keyword 'mask'"):
            plan(model, x, stages=2, mask=x)

    @pytest.mark.filterwarnings("ignore:.*torch.jit.script")
    def test_scripted_layers_are_planned_but_not_recomputed(self):
        model, x = blocks(2), torch.ones(64, 16)
        options = {"stages": 1, "chunks": 4, "schedule": "gpipe"}
        free = plan(model, x, **options)
        assert plan(model, x, memory_limit=peaks(free)[0] - 1, **options).checkpoint
        model[0] = torch.jit.script(model[0])
        weight = next(model.parameters())
        assert plan(model, x, **options).layers[0].flops == free.layers[0].flops
        assert next(model.parameters()) is weight
        with pytest.raises(ValueError, match="does not fit"):
            plan(model, x, memory_limit=0.8 * peaks(free)[0], **options)


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.table = 0, [], None

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        self.table = torch.ones(x.shape[1:])
        return x.mul_(self.table)


@needs_plan
@pytest.mark.parametrize("measure", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_everything_is_left_untouched(measure, fails):
    model = nn.Sequential(nn.ReLU(True), Caching(), nn.BatchNorm1d(4), nn.Dropout())
    model.append(nn.Linear(5 if fails else 4, 2)).eval()
    x = torch.randn(8, 4)
    before, tensors = copy.deepcopy((x, model.state_dict())), list(model.parameters())
    generator = torch.get_rng_state()
    if fails:
        with pytest.raises(RuntimeError, match=r"Layer '4' \(Linear\)"):
            plan(model, x, stages=2, measure=measure)
    else:
        plan(model, x, stages=2, measure=measure)
    torch.testing.assert_close((x, model.state_dict()), before, rtol=0, atol=0)
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), tensors, strict=True))
    assert (model[1].calls, model[1].seen, model[1].table) == (0, [], None)
    assert not any(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), generator)


@needs_plan
@pytest.mark.parametrize("measure", [False, True])
def test_a_weight_that_a_layer_only_refers_to_gets_no_gradient(measure):
    first = nn.Linear(4, 4)
    model = nn.Sequential(first, Apply(lambda x: x @ first.weight))
    plan(model, torch.ones(2, 4), stages=1, measure=measure)
    assert first.weight.grad is None


@needs_plan
class TestChoice:
    def test_a_heavy_head_gets_a_stage_to_itself(self):
        model = blocks(4).append(nn.Linear(16, 512))
        assert plan(model, torch.ones(8, 16), stages=2).balance == [4, 1]

    def test_the_schedule_says_how_many_micro_batches_are_held(self):
        def held(schedule):
            planned = plan(blocks(4), torch.ones(8, 16), stages=4, chunks=8, schedule=schedule)
            return [stage.memory.activations for stage in planned.stages[1:3]]

        saved = (16 + 64 + 64) * FLOAT
        assert held("gpipe") == [8 * saved, 8 * saved]
        assert held("1f1b") == [count * (saved + 16 * FLOAT) for count in (3, 2)]

    def test_the_printed_line_builds_a_pipe_with_the_plain_gradients(self):
        model, x, y = blocks(), torch.randn(256, 16), torch.randn(256, 16)
        free = plan(model, x, stages=2, chunks=4)
        planned = plan(model, x, stages=2, chunks=4, memory_limit=[peaks(free)[0] - 1, "1GiB"])
        assert len(planned.checkpoint) == 1
        assert planned.stages[0].time > free.stages[0].time
        plain = copy.deepcopy(model)
        pipe = eval(str(planned).splitlines()[-1], {"Pipe": Pipe, "module": model})
        assert (pipe.balance, pipe.chunks, pipe.checkpoint) == ([3, 3], 4, planned.checkpoint)
        pipe.train_step(x, target=y, loss_fn=nn.MSELoss())
        nn.MSELoss()(plain(x), y).backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (pipe, plain)))

    def test_the_idle_share_of_even_stages(self):
        x = torch.ones(6, 16, requires_grad=True)
        assert plan(blocks(3), x, stages=3, chunks=6).idle == pytest.approx(2 / 8, abs=1e-3)

    @pytest.mark.parametrize(
        ("rows", "stages", "given", "expected"),
        [(64, 1, None, 1), (64, 2, None, 8), (60, 2, None, 10), (3, 2, None, 3), (6, 2, 4, 3)],
    )
    def test_chunks(self, rows, stages, given, expected):
        assert plan(blocks(2), torch.ones(rows, 16), stages=stages, chunks=given).chunks == expected

    def test_more_chunks_come_before_recomputation(self):
        model, x = blocks(2), torch.ones(1024, 16)
        limit = peaks(plan(model, x, stages=2, chunks=16))
        planned = plan(model, x, stages=2, memory_limit=limit)
        assert (planned.chunks, planned.checkpoint) == (16, [])

    def test_batch_norm_keeps_two_rows(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        assert plan(model, torch.ones(8, 4), stages=2).chunks == 4

    def test_another_batch_dimension_is_in_the_line(self):
        planned = plan(blocks(2), Chunk(torch.ones(50, 2, 16), 1), stages=2)
        assert str(planned).endswith("chunks=2, checkpoint=[], batch_dim=1)")

    def test_measured_times_decide(self, monkeypatch):
        clock = [0]

        def taking(nanoseconds):
            def run(x):
                clock[0] += nanoseconds
                return x * x.sum().item()

            return Apply(run)

        monkeypatch.setattr(
            "pipe_adapter.planning.profiling.layer_run.LayerRun._now", lambda _: clock[0]
        )
        model, x = nn.Sequential(*map(taking, [900, 300, 300, 300])), torch.ones(4, 2)
        with pytest.raises(RuntimeError, match=r"(?s)Layer '0' \(Apply\) cannot.*measure=True"):
            plan(model, x, stages=2)
        planned = plan(model, x, stages=2, measure=True)
        assert (planned.balance, planned.chunks) == ([1, 3], 1)
        assert planned.step == pytest.approx(1800e-9)


@needs_plan
class TestSchedules:
    def test_all_five_are_judged_and_the_best_line_trains(self):
        model, x, y = blocks(8), torch.randn(64, 16, requires_grad=True), torch.randn(64, 16)
        planned = plan(model, x, stages=4, chunks=8)
        steps = {each.schedule: each.step for each in (planned, *planned.alternatives)}
        ideal = {"gpipe": 33, "1f1b": 33, "interleaved": 28.5, "zero_bubble": 27}
        ratios = {name: 33 * step / planned.step for name, step in steps.items()}
        assert ratios == pytest.approx(ideal | {"zero_bubble_v": 25.5}, rel=1e-3)
        best = planned.best
        assert (best.schedule, best.devices) == ("zero_bubble_v", [0, 1, 2, 3, 3, 2, 1, 0])
        assert best.idle == pytest.approx(1 / 17, abs=1e-3)
        assert best.device_map == dict(zip("01234567", best.devices, strict=True))
        assert plan(model, x, stages=4, chunks=8, schedule=best.schedule).stages == best.stages

        line = str(planned).partition("fits is zero_bubble_v:\n")[2].splitlines()[0]
        plain, pipe = copy.deepcopy(model), eval(line, {"Pipe": Pipe, "module": model})
        pipe.train_step(x, target=y, loss_fn=nn.MSELoss())
        nn.MSELoss()(plain(x), y).backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (pipe, plain)))

    def test_the_best_is_one_that_fits(self):
        model, x = blocks(8), torch.ones(512, 16)
        limit = max(peaks(plan(model, x, stages=4, chunks=8))) * 0.7
        planned = plan(model, x, stages=4, chunks=8, memory_limit=limit)
        assert planned.best.fits and max(peaks(planned.best)) <= limit
        assert not any(each.fits for each in planned.alternatives if "zero" in each.schedule)

    def test_an_error_names_a_schedule_that_fits(self):
        model, x = blocks(4), torch.ones(4096, 16)
        limit = max(peaks(plan(model, x, stages=2, chunks=32)))
        with pytest.raises(ValueError, match=r"It fits with schedule='\w+'"):
            plan(model, x, stages=2, chunks=32, memory_limit=limit, schedule="gpipe")

    @pytest.mark.parametrize("schedule", ["1f1b", "inference", "zero_bubble_v"])
    def test_without_stages_it_finds_the_fewest(self, schedule):
        model, x = blocks(12, 64), torch.ones(4, 64)
        options = {"schedule": schedule}
        options["memory_limit"] = 0.4 * peaks(plan(model, x, stages=1, **options))[0]
        found = plan(model, x, **options)
        assert found.fits and max(found.devices) + 1 == 3
        with pytest.raises(ValueError, match=r"3 (stage|device)s of .* would do"):
            plan(model, x, stages=2, **options)

    def test_inference_has_no_gradients(self):
        planned = plan(blocks(2), torch.ones(8, 16), stages=1, schedule="inference")
        memory = planned.stages[0].memory
        assert (memory.gradients, memory.optimizer, memory.activations) == (0, 0, 0)
        assert sum(layer.flops for layer in planned.layers) == 4 * (2 * 8 * 16 * 64)

    def test_a_layer_still_gets_a_keyword_called_blocks(self):
        class Repeating(nn.Linear):
            def forward(self, x, blocks=1):
                return super().forward(x.repeat(blocks, 1))

        model, x = nn.Sequential(Repeating(4, 4)), torch.ones(2, 4)
        once, thrice = (plan(model, x, stages=1, blocks=count).layers[0] for count in (1, 3))
        assert thrice.flops == 3 * once.flops

    def test_a_huge_batch_is_cut_into_no_more_than_the_limit(self):
        x = torch.empty(10**15 + 37, 16, device="meta")
        with pytest.raises(ValueError, match="at most 4096 micro-batches"):
            plan(blocks(2), x, stages=2, chunks=10**9)
        assert plan(blocks(2), x, stages=2).chunks == 8


@needs_plan
class TestErrors:
    def test_the_shortfall_and_the_stage_count_are_true(self):
        with torch.device("meta"):
            model, x = blocks(8, 8192), torch.ones(4, 8192)
        with pytest.raises(ValueError, match="does not fit in 2 stage") as caught:
            plan(model, x, stages=2, memory_limit="20GiB")
        over = float(re.search(r"over by ([\d.]+) GiB", str(caught.value))[1])
        stages = int(re.search(r"(\d+) stages of 20.00 GiB would do", str(caught.value))[1])
        assert plan(model, x, stages=2, memory_limit=f"{20.01 + over}GiB").balance == [4, 4]
        assert max(peaks(plan(model, x, stages=stages, memory_limit="20GiB"))) <= 20 * 2**30
        for options in ((2, f"{19.99 + over}GiB"), (stages - 1, "20GiB")):
            with pytest.raises(ValueError, match="does not fit"):
                plan(model, x, stages=options[0], memory_limit=options[1])

    def test_a_layer_that_is_too_large_is_named(self):
        model = blocks(2).append(nn.Linear(16, 100_000))
        with pytest.raises(ValueError, match=r"No number of stages would do: layer '2' \(Linear"):
            plan(model, torch.ones(2, 16), stages=2, memory_limit="1MiB")

    def test_more_stages_do_not_help_where_inputs_fill_the_memory(self):
        model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8))), torch.ones(8192, 4)
        limit = peaks(plan(model[:1], x, stages=1, chunks=8))[0]
        with pytest.raises(ValueError, match="earlier ones hold more micro-batches"):
            plan(model, x, stages=2, chunks=8, memory_limit=limit)

    @pytest.mark.parametrize(
        ("change", "error", "message"),
        [
            ({"module": nn.Linear(2, 2)}, ValueError, "no ModuleList or Sequential"),
            ({"module": nn.Sequential(nn.LazyLinear(2))}, ValueError, "0.weight belongs to a lazy"),
            ({"sample": ()}, ValueError, "needs a sample batch"),
            ({"sample": ((4, 16),)}, ValueError, "needs a sample batch"),
            ({"sample": (torch.ones(0, 16),)}, ValueError, "at least one row"),
            ({"stages": 3}, ValueError, "between 1 and 2 stages"),
            ({"stages": None}, TypeError, "or a memory_limit"),
            ({"stages": 2, "schedule": "interleaved"}, ValueError, "cannot fill 4"),
            ({"chunks": 0}, ValueError, "chunks must be at least 1"),
            ({"schedule": "zb"}, ValueError, "schedule must be one of 'gpipe', '1f1b'"),
            ({"optimizer": "lion"}, ValueError, "optimizer must be one of 'adam'"),
        ],
    )
    def test_bad_input(self, change, error, message):
        options = {"module": blocks(2), "sample": (torch.ones(4, 16),), "stages": 1} | change
        with pytest.raises(error, match=message):
            plan(options.pop("module"), *options.pop("sample"), **options)
