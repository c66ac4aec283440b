"""A save either loads, or fails and leaves the previous checkpoint."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from pipe_adapter import DistributedPipe, Pipe, load_checkpoint, save_checkpoint
from tests.distributed.ranks import on_ranks
from tests.state.models import WithExtraState

PLACES = ["parameter", "buffer", "extra state", "optimizer", "extra"]


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Keeps its values in another tensor, as the weights of quantization libraries do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda t: t.inner, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, cls, result)


class HashableDict(dict):
    def __hash__(self):
        return 0


class Run:
    """A model and an optimizer that have ``value`` in one place of their last layer."""

    def __init__(self, place, value, on_ranks=False):
        self.place, self.extra = place, value if place == "extra" else None
        self.layer = WithExtraState(value if place == "extra state" else None)
        self.layer.scale = nn.Parameter(torch.ones(2, 2))
        if place == "parameter":
            self.layer.table = nn.Parameter(value)
        elif place == "buffer":
            self.layer.register_buffer("table", value)
        self.model = nn.Sequential(nn.Linear(2, 2), self.layer)
        if on_ranks:
            self.model = DistributedPipe(self.model, [1, 1])
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        if place == "optimizer" and (not on_ranks or dist.get_rank() == 1):
            self.optimizer.state[self.layer.scale]["table"] = value

    def save(self, path):
        save_checkpoint(path, self.model, self.optimizer, extra=self.extra)

    def load(self, path):
        extra = load_checkpoint(path, self.model, self.optimizer)
        return {
            "extra state": self.layer.get_extra_state(),
            "optimizer": self.optimizer.state[self.layer.scale].get("table"),
            "extra": extra,
        }.get(self.place, getattr(self.layer, "table", None))


def check_subclass_loads(path, place, on_ranks=False):
    Run(place, torch.eye(2).as_subclass(Tagged), on_ranks).save(path)
    loaded = Run(place, torch.zeros(2, 2).as_subclass(Tagged)).load(path)
    assert loaded.tolist() == torch.eye(2).tolist()
    assert type(loaded) is (Tagged if place in ("parameter", "buffer") else torch.Tensor)


def check_refused(path, place, value, on_ranks=False, error=TypeError):
    Run(place, torch.ones(2, 2), on_ranks).save(path)
    before = sorted(path.rglob("*"))
    with pytest.raises(error, match=r"cannot (save .*(table|extra|scale)|write the checkpoint)"):
        Run(place, value, on_ranks).save(path)
    if on_ranks:
        dist.barrier()  # Rank 0 removes the new files.
    assert sorted(path.rglob("*")) == before
    assert Run(place, torch.zeros(2, 2)).load(path).tolist() == torch.ones(2, 2).tolist()


@pytest.mark.parametrize("place", PLACES)
def test_a_subclass_is_stored_as_its_data(tmp_path, place):
    check_subclass_loads(tmp_path, place)


@pytest.mark.parametrize("place", PLACES)
def test_a_subclass_that_wraps_its_data_is_refused(tmp_path, place):
    check_refused(tmp_path, place, Wrapper(torch.eye(2)))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("place", PLACES[2:])
def test_other_values_that_would_not_load_are_refused(tmp_path, place):
    check_refused(tmp_path, place, {HashableDict(): 1})
    check_refused(tmp_path, place, torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))
    check_refused(tmp_path, place, [torch.ones(1, device="meta")], error=ValueError)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("place", ["buffer", "extra state", "extra"])
def test_a_compressed_sparse_tensor_loads(tmp_path, place):
    Run(place, torch.eye(2).to_sparse_csr()).save(tmp_path)
    loaded = Run(place, torch.eye(2).neg().to_sparse_csr()).load(tmp_path)
    assert loaded.to_dense().tolist() == torch.eye(2).tolist()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_optimizer_state_that_an_older_torch_would_not_load_is_refused(tmp_path):
    check_refused(tmp_path, "optimizer", torch.eye(2).to_sparse_csr())


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_from_bitsandbytes_resumes(tmp_path, bits):
    layers = pytest.importorskip("bitsandbytes").nn

    def build(base_seed, head_seed):
        torch.manual_seed(base_seed)
        if bits == 4:
            base = layers.Linear4bit(64, 64, quant_type="nf4")
        else:
            base = layers.Linear8bitLt(64, 64, has_fp16_weights=False)
        torch.manual_seed(head_seed)
        return nn.Sequential(base, nn.Linear(64, 2)).to("cpu")

    saved, resumed, x = build(0, 1), build(0, 2), torch.randn(2, 64)
    save_checkpoint(tmp_path, saved)
    load_checkpoint(tmp_path, Pipe(resumed, [1, 1], devices=["cpu", "cpu"]))
    assert torch.equal(resumed(x), saved(x))
    if bits == 4:  # Its scales cannot be loaded, and others would give wrong weights.
        with pytest.raises(RuntimeError, match="absmax"):
            load_checkpoint(tmp_path, build(3, 2))


@on_ranks(2)
def test_unusual_values_on_ranks(tmp_path):
    for place in PLACES:
        check_subclass_loads(tmp_path / f"subclass {place}", place, on_ranks=True)
        values = [Wrapper(torch.eye(2))]
        if place in PLACES[2:]:
            values += [{HashableDict(): 1}, torch.eye(2).to_sparse()]
        for value in values:
            check_refused(tmp_path / place, place, value, on_ranks=True, error=(TypeError, OSError))


@on_ranks(2)
def test_a_shard_of_a_model_that_is_no_pipe_is_refused(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    shard = distribute_tensor(torch.eye(2), init_device_mesh("cpu", (2,)), [Shard(0)])
    with pytest.raises(TypeError, match="only a shard"):
        Run("parameter", shard).save(tmp_path)
    assert not (tmp_path / "checkpoint.json").exists()
