"""This rank's part of a model: its stages on its device, and who else holds the same tensors."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.torch_compat import child_slots, is_persistent, twin
from pipe_adapter.batch import tree
from pipe_adapter.blocks.replay.places import holders_in
from pipe_adapter.distributed.communicator import Communicator
from pipe_adapter.distributed.cutting import StagedModel
from pipe_adapter.distributed.replicas import Replicated, Sharded, Single
from pipe_adapter.distributed.stale import StaleGuard, refuse_save_pretrained
from pipe_adapter.distributed.ties import broadcast, find_ties
from pipe_adapter.exact.reach import Reach
from pipe_adapter.keys.renaming import some
from pipe_adapter.model.devices import physical
from pipe_adapter.model.placement import place
from pipe_adapter.model.ties import tensor_slots
from pipe_adapter.runtime.traits import Traits, traits_of


class ModelPart:
    module: nn.Module
    """Holds this rank's tensors alone, under the plain model's names."""
    whole: dict[str, Any]
    """The whole model's state dict, with meta tensors for values."""
    aliases: list[list[str]]
    """The names of each tensor in the whole model that has several."""
    unloaded: set[str]
    """The keys that were on the meta device, and that have not been loaded since."""

    def __init__(
        self, staged: StagedModel, comm: Communicator, device: torch.device, *, shard: bool
    ) -> None:
        self.comm = comm
        self.device = device
        self.stages = {index: staged.stages[index] for index in comm.layout.stages_of(comm.rank)}
        self.replayed: Any = staged.replayed
        self.skip_keys = staged.skip_keys
        self.model: Any = staged.model if staged.replayed else None
        self.sharded = shard and comm.layout.replicas > 1
        shapes = {id(tensor): _on_meta(tensor) for tensor, _ in staged.tensors}
        self._on_meta = list(shapes.values())
        state = staged.model.state_dict(keep_vars=True)
        self.whole = {key: shapes.get(id(value)) for key, value in state.items()}
        names = (list(dict.fromkeys(slot.path for slot in slots)) for _, slots in staged.tensors)
        self.aliases = [paths for paths in names if len(paths) > 1]
        self._dropped: set[str] = set()
        if staged.replayed:
            self._drop_others(staged, shapes)
            self.module = twin(staged.model, nn.Module)
        else:
            named = [item for stage in self.stages.values() for item in child_slots(stage).items()]
            self.module = nn.Sequential(OrderedDict(named))

        self.holder_names = HolderNames(None if staged.replayed else staged.model, self.roots())

        with comm.communicating():
            comm.connect(physical(device))
            self.ties = find_ties(staged.tensors, comm)
        comm.gather("DistributedPipe()", self._place)
        self.stale = StaleGuard(self.module.modules(), self._trained_elsewhere(staged.model))
        with comm.communicating():
            self._equalise()
        self.replicas = Single()
        comm.gather("DistributedPipe()", lambda: self._replicate(staged.names))

    def _drop_others(self, staged: StagedModel, shapes: dict[int, Tensor]) -> None:
        """Leave the other ranks' tensors as plain attributes, which show a shape and a dtype."""
        for tensor, slots in staged.tensors:
            # A module that has several names has one table for all of them.
            kept = {(id(slot.table), slot.name) for slot in slots if slot.stage in self.stages}
            for slot in slots:
                if (id(slot.table), slot.name) not in kept:
                    self._dropped.add(slot.path)
                    slot.table.pop(slot.name, None)
                    owner = staged.model.get_submodule(slot.path.rpartition(".")[0])
                    vars(owner)[slot.name] = shapes[id(tensor)]
        for module in staged.model.modules() if self._dropped else ():
            if hasattr(type(module), "save_pretrained"):
                vars(module)["save_pretrained"] = refuse_save_pretrained

    def _trained_elsewhere(self, model: nn.Module) -> Iterator[nn.Module]:
        own = set(self.module.parameters())
        for module in () if self.replayed else set(model.modules()) - set(self.module.modules()):
            if not own.issuperset(module.parameters(recurse=False)):
                yield module

    def _place(self) -> None:
        home = physical(self.device)
        self.unloaded = {
            key
            for key, value in self.module.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor) and value.is_meta
        }
        accelerator.select(home)
        for tensor, slots in tensor_slots([self.module]):
            if tensor.is_meta:
                real = _like(tensor, torch.zeros_like(tensor, device=home))
                for slot in slots:
                    slot.table[slot.name] = real
        place([self.module], [self.device])

    def _equalise(self) -> None:
        """Every copy starts from the values that its first stage has in replica 0."""
        if self.comm.dp_group:
            for tensor in (*self.module.parameters(), *self.module.buffers()):
                broadcast(tensor, self.comm.dp_ranks[0], self.comm.dp_group)
        for tie in self.ties:
            broadcast(tie.held_by(self.module), tie.ranks[0], tie.group)

    def _replicate(self, blocks: list[str]) -> None:
        if self.sharded:
            self.replicas = Sharded(self.module, blocks, self.comm)
        elif self.comm.dp_group:
            self.replicas = Replicated(self.module, self.comm)

    def follow_cast(self, cast: Callable[[Tensor], Tensor]) -> None:
        """Give the meta tensors the dtypes that ``cast`` gives real ones; a forward may ask."""
        for tensor in self._on_meta:
            dtype = cast(torch.empty(0, dtype=tensor.dtype, device=self.comm.device)).dtype
            tensor.data = tensor.data.to(dtype)

    def roots(self, stage: int | None = None) -> dict[str, Any]:
        """The modules whose code this rank runs, or one of its stages, by their names."""
        if self.replayed:
            return {"": self.model}
        return dict(child_slots(self.module if stage is None else self.stages[stage]))

    def traits(self) -> list[Traits]:
        """Those of each stage. Other ranks' stages do nothing here."""
        return [
            traits_of(self.stages[index].modules()) if index in self.stages else Traits(True)
            for index in range(self.comm.layout.stages)
        ]

    def rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Let the ranks find out what a replayed model's stages hand on for such a micro-batch."""
        if not self.replayed:
            return
        args, kwargs = tree.map_tensors(lambda t: t.to(self.comm.device), (args, kwargs))
        self.replayed.prepare(list(self.stages), args, kwargs, self.exchange)

    def exchange(self, work: Callable[[], Any]) -> list[Any]:
        """The result of ``work`` on each rank of this replica, during a rehearsal."""
        return list(self.comm.gather("a rehearsal", work, everywhere=False).values())

    def align_copies(self) -> None:
        """After averaging: give every replica the first one's buffers, as DDP does.

        Tied copies get one gradient too, since a hook or the order of a sum may round theirs apart.
        """
        if not self.comm.dp_group:
            return
        for buffer in _saved_buffers(self.module):
            broadcast(buffer, self.comm.dp_ranks[0], self.comm.dp_group)
        for tie in self.ties:
            if (gradient := tie.held_by(self.module).grad) is not None:
                broadcast(gradient, tie.ranks[0], tie.group)

    def holds(self, key: str) -> bool:
        """Whether a key of the plain model is this rank's."""
        if self.replayed:
            return key not in self._dropped
        return key.partition(".")[0] in child_slots(self.module)

    def check_loaded(self) -> None:
        if self.unloaded:
            raise RuntimeError(
                f"The model was built on the meta device, so {some(sorted(self.unloaded))} have no "
                "values yet.\nCall load_checkpoint(path, pipe) or pipe.load_state_dict(...) first."
            )


class HolderNames:
    """Names for the objects that an ``nn.Sequential``'s layers reach, the same on every rank.

    They are chosen while the model is whole, and keep nothing of other ranks' layers alive.
    """

    def __init__(self, model: nn.Module | None, own: dict[str, Any]) -> None:
        whole = Reach({} if model is None else child_slots(model), with_process=False)
        reached = Reach({} if model is None else own, with_process=False)
        kept = {id(holder) for _, holder in holders_in(reached)}
        self._modules = WeakKeyDictionary(whole.modules)
        self._holders = {
            id(holder): (place.path, holder)
            for place, holder in holders_in(whole)
            if id(holder) in kept and not isinstance(holder, nn.Parameter)
        }

    def of(self, reach: Reach) -> Iterator[tuple[str, Any]]:
        """Each holder and tensor in ``reach``, after its name."""
        for (path, module, _), holder in holders_in(reach):
            if id(holder) in self._holders:
                path = self._holders[id(holder)][0]
            elif module is not None and module in self._modules:
                prefix = reach.modules[module]
                if f"{path}.".startswith(f"{prefix}."):
                    path = self._modules[module] + path.removeprefix(prefix)
            yield path, holder


def _on_meta(tensor: Tensor) -> Tensor:
    return _like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    """``values`` as a parameter, if ``tensor`` is one."""
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(values, tensor.requires_grad) if is_parameter else values


def _saved_buffers(layers: nn.Module) -> list[Tensor]:
    return [
        buffer
        for module in layers.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent(module, name)
    ]
