"""``generate`` on a model whose stages are in several processes.

Every rank runs the model's own ``generate``. Each forward that it asks for goes through the stages
in turn, and all ranks get its output, so they all pick the same tokens.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch

from pipe_adapter import huggingface
from pipe_adapter._utils import accelerator
from pipe_adapter._utils.errors import add_note
from pipe_adapter._utils.torch_compat import never_compiled
from pipe_adapter._utils.undo import Binding, with_bindings
from pipe_adapter.batch import tree
from pipe_adapter.blocks.replay.caches import SplitCaches
from pipe_adapter.blocks.replay.errors import refusal
from pipe_adapter.blocks.replay.model import ModelCall
from pipe_adapter.blocks.replay.operators import intercept
from pipe_adapter.distributed.agreement import fingerprint
from pipe_adapter.distributed.message import Message
from pipe_adapter.distributed.part import ModelPart

T = TypeVar("T")


class _GivenCache(int):
    """Stands for a cache in an output, by its position: each rank puts in its own."""


def generate(part: ModelPart, *args: Any, **kwargs: Any) -> Any:
    comm, model = part.comm, part.model

    def check() -> None:
        if not hasattr(model, "generate"):
            raise TypeError(
                "pipe.generate runs the model's own generate, and this model has none.\n"
                "Call pipe(...) in a loop of your own."
            )
        part.check_loaded()

    comm.gather("generate", check, everywhere=part.sharded)
    args, kwargs = tree.map_tensors(lambda t: t.to(comm.device), (args, kwargs), objects=False)
    with torch.no_grad(), part.replicas.whole_parameters():
        return _RankGeneration(part).run(partial(model.generate, *args, **kwargs))


class _RankGeneration:
    def __init__(self, part: ModelPart) -> None:
        self._comm = part.comm
        self._replayed = part.replayed
        self._own = list(part.stages)
        self._in_forward = False
        self._all_raised = False

    def run(self, generate: Callable[[], T]) -> T:
        try:
            result = with_bindings(self._bindings(), generate)
        except Exception as error:
            if not self._all_raised:
                self._exchange(partial(_raise, error))
            raise
        self._require_same(lambda: None)
        return result

    def _bindings(self) -> Iterator[Binding]:
        """``generate`` may call any part of the model, such as the encoder."""
        ownership = self._replayed.ownership
        parts = {unit.name: unit.module for unit in ownership.units}
        parts |= {name: m for name, m in ownership.between.items() if any(m.children())}
        for name, module in parts.items():
            yield intercept(module, partial(self._forward, name))

    def _exchange(self, work: Callable[[], T]) -> list[T]:
        try:
            return list(self._comm.gather("generate", work, everywhere=False).values())
        except Exception:
            self._all_raised = True
            raise

    def _require_same(self, describe: Callable[[], Any]) -> None:
        if len(set(self._exchange(describe))) > 1:
            self._all_raised = True
            raise ValueError(
                "The ranks disagree on the tokens so far, or on when to stop.\nPass generate the "
                "same arguments on every rank, and stop by length or tokens, not by time."
            )

    def _forward(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._in_forward:
            return forward(*args, **kwargs)
        self._in_forward = True
        try:
            # Looked up at each run, so that a stage can intercept it too.
            module = self._replayed.ownership.modules[name]
            call = ModelCall(
                name, lambda *a, **k: module.forward(*a, **k), args, kwargs, caching=True
            )
            return never_compiled(self._through_stages)(call)
        finally:
            self._in_forward = False

    def _through_stages(self, call: ModelCall) -> Any:
        comm, last = self._comm, len(self._replayed.stages) - 1
        self._require_same(lambda: (call.name, fingerprint(call.given)))
        self._replayed.agree(self._own, call, self._exchange)
        given = (*call.args, *(call.kwargs[name] for name in sorted(call.kwargs)))
        caches = SplitCaches(list(filter(huggingface.is_cache, given)), comm.device)
        start = caches.outline()
        handed: Any = None, start  # None in the place of this pair says that a stage has failed.
        failure = None
        for stage in self._own:
            if stage and stage - 1 not in self._own:
                with comm.communicating():
                    handed = comm.recv(comm.rank_of(stage - 1))
            is_sent = stage == last or stage + 1 not in self._own
            try:
                if handed is not None:
                    if stage != self._own[0]:
                        caches.follow(start)
                    handed = self._run_stage(stage, call, caches, *handed)
                    handed = Message(handed, comm.device) if is_sent else handed
            except Exception as error:
                add_note(error, f"Raised in stage {stage} on {comm.device}, during generate.")
                handed, failure = None, error
            if is_sent and stage < last:
                with comm.communicating():
                    comm.send(handed, comm.rank_of(stage + 1))
        with comm.communicating():
            handed = comm.broadcast(handed, comm.rank_of(last))
        if handed is None:
            self._exchange(partial(_raise, failure))
        (output, random_state), outline = handed
        caches.follow(outline)
        if accelerator.has_generator(comm.device):  # All ranks must sample alike.
            accelerator.set_rng_state(random_state, comm.device)
        else:
            torch.set_rng_state(random_state)
        return tree.map_leaves(
            lambda leaf: caches.caches[leaf] if type(leaf) is _GivenCache else leaf,
            output,
            objects=False,
        )

    def _run_stage(
        self, stage: int, call: ModelCall, caches: SplitCaches, received: Any, outline: Any
    ) -> Any:
        pending = [outline] if stage else []

        def catch_up() -> None:
            # Not sooner: the code ahead of the blocks asks how many tokens came before this call.
            while pending:
                caches.follow(pending.pop())

        result = self._replayed.run(stage, received, call, catch_up)
        catch_up()
        if stage == len(self._replayed.stages) - 1:
            output = tree.map_leaves(partial(_without_cache, caches), result, objects=False)
            result = output, _random_state(self._comm.device)
        return result, caches.outline()


def _without_cache(caches: SplitCaches, leaf: Any) -> Any:
    if not huggingface.is_cache(leaf):
        return leaf
    for position, cache in enumerate(caches.caches):
        if cache is leaf:
            return _GivenCache(position)
    raise refusal(
        "The forward builds a cache of its own, which the ranks cannot keep in step.",
        "Pass use_cache=False",
    )


def _random_state(device: torch.device) -> torch.Tensor:
    on_gpu = accelerator.has_generator(device)
    return accelerator.get_rng_state(device) if on_gpu else torch.get_rng_state()


def _raise(error: Exception | None) -> None:
    if error is not None:
        raise error
