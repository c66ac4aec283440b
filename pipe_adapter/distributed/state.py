"""Save, load and gather the state of a ``DistributedPipe``, of which each rank has a part."""

from collections import ChainMap, OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from pipe_adapter._utils.dtensor import sharded_like, whole_tensor
from pipe_adapter.batch import tree
from pipe_adapter.distributed.loading import own_entries
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.huggingface.pretrained.reading import read_folder
from pipe_adapter.keys.renaming import metadata_of, some, tagged, under, with_metadata
from pipe_adapter.state.dcp_storage import DcpStorage, NotWritten
from pipe_adapter.state.entries import EXTRA, PARTIAL, collect, keys_to_load
from pipe_adapter.state.extra import extra_entry, read_extra
from pipe_adapter.state.folder import Generation, current_generation, new_generation
from pipe_adapter.state.loading import Loader
from pipe_adapter.state.names import PlainNames
from pipe_adapter.state.optimizer import named_state_dict
from pipe_adapter.state.signals import deferring_signals
from pipe_adapter.state.values import encode, on_cpu, unusual_tensors

_PLACEHOLDER = "."  # No parameter can have this name.
_BY_PARAMETER = ("state", "group")


class _Names(PlainNames):
    def __init__(self, module: nn.Module, placeholder: nn.Parameter) -> None:
        super().__init__(module)
        self.placeholder = placeholder

    def parameters(self) -> dict[Tensor, list[str]]:
        return super().parameters() | {self.placeholder: [_PLACEHOLDER]}


class RankState:
    """Every rank makes the same calls. If one fails, all raise."""

    def __init__(self, part: ModelPart, layers: list[str], placeholder: nn.Parameter) -> None:
        self.part = part
        self.comm = part.comm
        self.names = _Names(part.module, placeholder)
        self._place = self.comm.rank, self.comm.world.size
        self._layered = self.part.model is None
        ordered = layers if self._layered else self.part.whole
        self._order = {name: index for index, name in enumerate(ordered)}
        self._first = {name: tie.names[0] for tie in self.part.ties for name in tie.names}
        self._local = {name: tie.local_names[0] for tie in self.part.ties for name in tie.names}

    @deferring_signals()
    def save(
        self, path: Path, optimizer: Optimizer | None, extra: Any, trainable_only: bool
    ) -> None:
        comm = self.comm
        call = _call(f"save_checkpoint(trainable_only={bool(trainable_only)})", optimizer)
        tensors: dict[str, Tensor] = {}

        def encoded() -> tuple[dict[str, Any], Any, list[str]]:
            self.part.check_loaded()
            index = self._index(collect(self.names, optimizer, trainable_only), tensors)
            return index, encode(extra, f"{EXTRA}/{comm.rank}", tensors), unusual_tensors(tensors)

        parts, extras, unusual = zip(
            *(v for _, v in sorted(comm.gather(call, encoded).items())), strict=True
        )
        with ExitStack() as stack:
            begun: list[Generation] = []

            def begin() -> list[str]:
                if comm.rank == 0:
                    begun.append(stack.enter_context(new_generation(path, "dcp")))
                return [generation.folder.name for generation in begun]

            folder = path / comm.gather(call, begin)[0][0]
            comm.gather(call, partial(require_shared, folder))
            failure = None
            with comm.communicating():
                try:
                    DcpStorage().write(folder, tensors, comm.world_control)
                except NotWritten as error:
                    failure = error
            if failure is not None:
                raise failure
            sums = comm.gather(call, partial(Generation(folder, "dcp").sum_tensors, *self._place))

            def commit() -> None:
                for generation in begun:
                    index = self._merged([parts[rank] for rank in comm.pp_ranks])
                    index |= extra_entry(list(extras))
                    generation.finish(
                        index, dict(ChainMap(*sums.values())), sorted({*chain(*unusual)})
                    )
                    stack.close()

            comm.gather(call, commit)

    def _index(self, entries: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
        index = {}
        for key, value in entries.items():
            section, _, name = key.partition("/")
            first = f"{section}/{self._first[name]}" if name in self._first else key
            if section in _BY_PARAMETER and name != _PLACEHOLDER:
                index[first] = encode(value, first, tensors)
            elif isinstance(value, nn.Parameter) and first != key:
                index[key] = {"tensor": first}
            elif section not in _BY_PARAMETER:
                index[key] = encode(value, key, tensors)
        return index

    def load(self, path: Path, optimizer: Optimizer | None) -> Any:
        call = _call("load_checkpoint", optimizer)
        with ExitStack() as stack:
            found: list[Generation] = []
            extra = None

            def check() -> str:
                found.append(stack.enter_context(current_generation(path)))
                found[0].check_tensors(*self._place)
                return found[0].folder.name

            def load() -> None:
                nonlocal extra
                index = found[0].read_index()
                extra = read_extra(found[0], index, *self._place)
                entries = found[0].read(index, self._own_keys(index, optimizer))
                loader = stack.enter_context(Loader(self.names, self.part.unloaded))
                loader.load(self._fitted(entries, optimizer), optimizer)

            if len(set(self.comm.gather(call, check).values())) > 1:
                raise ValueError(
                    f"the ranks found different checkpoints in {path}.\n"
                    "Give all of them the same folder, on a file system that they share."
                )
            self.comm.gather(call, load)
        return extra

    def load_pretrained(self, folder: Path) -> None:
        """Load a Hugging Face folder, of which this rank reads only its own tensors."""
        part = self.part
        model = self.names.model if part.model is None else part.model
        with Loader(self.names, part.unloaded) as loader:
            read = partial(
                read_folder, folder, loader, self.names, model, part.whole, part.unloaded
            )
            self.comm.gather("load_checkpoint of a Hugging Face folder", read)

    def _own_keys(self, index: Mapping[str, Any], optimizer: Optimizer | None) -> list[str]:
        if strays := [key for key in under(index, "model/") if self._position(key) < 0]:
            raise RuntimeError(f"Unexpected key(s) in the checkpoint: {some(strays)}.")
        names = {key: key.partition("/")[2] for key in index}
        own = [k for k, n in names.items() if not n or n in self._local or self.part.holds(n)]
        a_group = [key for key in index if key.startswith("group/")][:1]
        return keys_to_load(own + a_group, optimizer)

    def _fitted(self, entries: Mapping[str, Any], optimizer: Optimizer | None) -> dict[str, Any]:
        """The entries under this rank's names, and sharded as its parameters are."""
        fitted = {
            k: v for k, v in entries.items() if k.startswith(("module/", "optimizer", PARTIAL))
        }
        fitted |= tagged("model/", own_entries(under(entries, "model/"), self.part))
        parameters = dict(self.part.module.named_parameters(remove_duplicate=False))
        for section in _BY_PARAMETER:
            for saved, value in under(entries, f"{section}/").items():
                if self.part.holds(name := self._local.get(saved, saved)):
                    shard = partial(sharded_like, parameters.get(name))
                    fitted[f"{section}/{name}"] = tree.map_tensors(shard, value)
        trained = [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]
        if any(parameter is self.names.placeholder for parameter in trained):
            # So that a rank without parameters shows the same learning rate as the others.
            fitted[f"group/{_PLACEHOLDER}"] = next(iter(under(entries, "group/").values()), {})
        return fitted

    def full_state_dict(self) -> OrderedDict[str, Any]:
        def entries() -> dict[str, Any]:
            self.part.check_loaded()
            state = self.names.state_dict()
            return tagged("model/", state) | tagged("module/", metadata_of(state))

        found = self._merged(self.gathered("full_state_dict", entries))
        state = under(found, "model/")
        for names in self.part.aliases:
            if saved := [name for name in names if name in state]:
                state.update(dict.fromkeys(saved, state[saved[0]]))
        return with_metadata(state, under(found, "module/"))

    def full_optimizer_state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        def entries() -> dict[str, Any]:
            named = named_state_dict(optimizer, self.names.parameters())
            for group in named["param_groups"]:
                members = (self._first.get(name, name) for name in group["params"])
                group["params"] = [name for name in members if name != _PLACEHOLDER]
            named["state"].pop(_PLACEHOLDER, None)  # A gradient scaler gives it a gradient.
            state = {self._first.get(name, name): v for name, v in named.pop("state").items()}
            return tagged("state/", state) | {"rest": named}

        if not (parts := self.gathered("full_optimizer_state_dict", entries)):
            return {}
        groups: dict[tuple[int, str], dict[str, Any]] = {}
        for part in parts:
            for position, group in enumerate(part["rest"]["param_groups"]):
                if members := group.pop("params"):
                    merged = groups.setdefault((position, repr(group)), {**group, "params": []})
                    names = dict.fromkeys(merged["params"] + members)
                    merged["params"] = sorted(names, key=self._position)
        ordered = [groups[key] for key in sorted(groups, key=lambda key: key[0])]
        state = under(self._merged(parts), "state/")
        return {"state": state, **parts[0]["rest"], "param_groups": ordered}

    @deferring_signals()
    def gathered(self, call: str, entries: Callable[[], dict[str, Any]]) -> list[dict[str, Any]]:
        """On rank 0, the entries of each rank of its replica; elsewhere nothing."""
        comm, own = self.comm, {}

        def keys() -> list[str]:
            own.update(entries())
            return list(own)

        listed, kept = comm.gather(call, keys), {}
        with comm.communicating():
            for key, value in own.items() if self.part.sharded or comm.replica == 0 else ():
                whole = on_cpu(tree.map_tensors(whole_tensor, value), copy_all=True)
                if comm.rank == 0:
                    kept[key] = whole
                elif comm.replica == 0:
                    dist.send_object_list([whole], 0, comm.pp_control)
            if comm.rank:
                return []
            received = partial(_received, comm.pp_control)
            return [kept, *({key: received(r) for key in listed[r]} for r in comm.pp_ranks[1:])]

    def _merged(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        """The ranks' entries, in the order of the layers."""
        merged = {key: value for part in parts for key, value in part.items()}
        keys = sorted(merged, key=lambda key: self._position(key.partition("/")[2]))
        return {key: merged[key] for key in keys}

    def _position(self, name: str) -> int:
        return self._order.get(name.partition(".")[0] if self._layered else name, -1)


def _call(name: str, optimizer: Optimizer | None) -> str:
    return f"{name} with {'no optimizer' if optimizer is None else type(optimizer).__name__}"


def _received(group: Any, rank: int) -> Any:
    box = [None]
    dist.recv_object_list(box, rank, group)
    return box[0]


def require_shared(folder: Path) -> None:
    # Listing it makes a network file system look again.
    if not (folder.parent.is_dir() and folder in folder.parent.iterdir()):
        raise FileNotFoundError(
            f"rank 0 began to save, but its folder does not show in {folder.parent}.\n"
            "Give all ranks the same folder, on a file system that they share."
        )
