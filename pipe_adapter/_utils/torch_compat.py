"""The private torch names that the parts share, and the differences between torch versions."""

import pickle
import pickletools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn, overrides
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.undo import Undo

M = TypeVar("M", bound=nn.Module)

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

BatchNorm = nn.modules.batchnorm._BatchNorm
DispatchMode = TorchDispatchMode
COMPILES_UNDER_MODES = hasattr(TorchDispatchMode, "ignore_compile_internals")
RESUMES_BACKWARD = TORCH_VERSION >= (2, 10)
"""Whether a backward can start from a node in the middle of a graph."""
READS_SAVED_TENSORS_HOOKS = TORCH_VERSION >= (2, 8)


_FRAMES: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
SKIPS_FRAMES = hasattr(_FRAMES, "set_code_exec_strategy")  # From torch 2.7 on.


def skip_frames_of(function: Callable[..., Any]) -> None:
    """Keep ``torch.compile`` from starting on ``function``. It may still trace it for a caller."""
    if SKIPS_FRAMES:
        skip = _FRAMES._FrameAction.SKIP
        _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(skip, skip))


class UncompiledDispatchMode(TorchDispatchMode):
    """Does without torch's guard against compiling: a slow import, and twice each call's cost."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        skip_frames_of(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return not SKIPS_FRAMES


_DETACH = torch.ops.aten.detach.default


def redispatch(func: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
    """Call an operator from a dispatch mode."""
    result = func(*args, **kwargs) if kwargs else func(*args)
    if func is _DETACH and not isinstance(result, Tensor):
        # torch 1.13 detaches a scalar that a hook has saved, and then refuses its own result.
        return torch.tensor(result, dtype=args[0].dtype, device="cpu")
    return result


# The insides of a module. The public iterators hide repeats and empty slots, and cannot rebind.

MODULE_INTERNALS = frozenset(vars(nn.Module()))
_TABLES = ("_modules", "_parameters", "_buffers")
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_HOOK_OPTIONS = ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
_HOOKS = (*_FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def tables_of(module: nn.Module) -> list[Any]:
    """Where ``module`` keeps its children, tensors and hooks."""
    state = vars(module)
    return [state[name] for name in (*_TABLES, *_HOOKS) if name in state]


def has_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).get, _HOOKS))


def global_hooks() -> list[dict[int, Any]]:
    return [
        hooks for name in _GLOBAL_HOOKS if (hooks := vars(nn.modules.module).get(name)) is not None
    ]


def cached_parametrizations() -> dict[Any, Any]:
    return nn.utils.parametrize._cache


def has_global_hooks() -> bool:
    return any(map(vars(nn.modules.module).get, _GLOBAL_HOOKS))


def twin(module: nn.Module, cls: type[M]) -> M:
    """A ``cls`` that shares the children, tensors and hooks of ``module``, now and later."""
    other = object.__new__(cls)
    vars(other).update(vars(module))
    vars(other).pop("_compiled_call_impl", None)  # It is bound to the original.
    return other


def replica(module: M) -> M:
    """A shallow copy of ``module`` whose slots can be rebound without touching the original."""
    other = twin(module, type(module))
    state = vars(other)
    for name in (*_TABLES, *filter(state.get, _FORWARD_HOOKS + _HOOK_OPTIONS)):
        state[name] = state[name].copy()
    return other


def share_own_tensors(source: nn.Module, target: nn.Module) -> None:
    """Make what is registered on ``source`` itself show on ``target``, now and later."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(target)[table] = vars(source)[table]


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside ``torch.compile`` or ``checkpoint_wrapper``, if this is one of them."""
    slots = module._modules
    return next((slots[name] for name in _WRAPPED if name in slots), None)


def rewrap(wrapper: Any, inner: nn.Module) -> nn.Module:
    """The same wrapper as :func:`wrapped_by` saw, around another module."""
    if "_orig_mod" in wrapper._modules:
        return type(wrapper)(inner, wrapper.dynamo_ctx)
    other = replica(wrapper)
    other._checkpoint_wrapped_module = inner
    return other


def is_compiled(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None or "_orig_mod" in module._modules


def move_target(*args: Any, **kwargs: Any) -> torch.device | None:
    """The device that ``Module.to(*args, **kwargs)`` would move to, if any."""
    given = args[0] if args else kwargs.get("device")
    if type(given) is int:  # torch would look for a GPU, and fail if there is none.
        return torch.device(accelerator.kind(), given)
    return torch._C._nn._parse_to(*args, **kwargs)[0]


# Tensors and autograd.


def version(tensor: Tensor) -> int:
    """A number that grows with every write in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, number: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def swap_contents(one: Tensor, other: Tensor) -> None:
    """Unlike ``torch.utils.swap_tensors``, this allows views, and leaves classes and attributes."""
    torch._C._swap_tensor_impl(one, other)


def set_data(tensor: Tensor, data: Tensor) -> None:
    """``tensor.data = data``, which torch refuses between the CPU and a plug-in's device."""
    if torch._has_compatible_shallow_copy_type(tensor, data):
        tensor.data = data
    else:
        swap_contents(tensor, data.data.requires_grad_(tensor.requires_grad))


def storage_id(tensor: Tensor) -> int:
    """A number that views of one storage share."""
    if tensor.layout != torch.strided or tensor.device.type == "lazy":
        return id(tensor)
    return storage_of(tensor)._cdata


def storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if TORCH_VERSION >= (2, 0) else tensor.storage()


def is_traced(tensor: Tensor) -> bool:
    """Whether this is one of the stand-ins that ``torch.compile`` runs a layer on to trace it."""
    return type(tensor) is not Tensor and type(tensor).__module__.startswith("torch._subclasses")


def gradient_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """The tables of those that run before its gradient is accumulated, and after, if it has any."""
    tables = tensor._backward_hooks, getattr(tensor, "_post_accumulate_grad_hooks", None)
    return [table for table in tables if table]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or getattr(tensor, "_post_accumulate_grad_hooks", None))


def will_run(node: Any) -> bool:
    """Whether the backward that is under way gets to ``node``."""
    return torch._C._will_engine_execute_node(node)


def backward_id() -> int:
    """A number that tells the backward that is under way from all others."""
    return torch._C._current_graph_task_id()


def graph_may_be_reused() -> bool:
    """Whether the running backward was asked to retain its graph, or torch cannot tell."""
    ask = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None)
    return ask is None or ask()


def run_backward(
    roots: Iterable[Any],
    gradients: Iterable[Tensor],
    *,
    retain_graph: bool = False,
    inputs: Iterable[Tensor] = (),
) -> None:
    """``torch.autograd.backward`` without its checks in Python, which the engine makes again."""
    given = tuple(roots), tuple(gradients), retain_graph, False, tuple(inputs)
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward(*given, allow_unreachable=True, accumulate_grad=True)


def next_sequence_number() -> int:
    """The number of this thread's next autograd node. Backward runs higher ones first."""
    return torch._C._autograd._get_sequence_nr() if TORCH_VERSION >= (2, 3) else 0


def skip_sequence_numbers(until: int) -> None:
    """Number this thread's next autograd nodes from ``until`` on. There is no setter."""
    for _ in range(until - next_sequence_number()):
        torch._C._functions.UndefinedGrad()


def after_backward(function: Callable[[], None]) -> None:
    """Call ``function`` when the backward that is under way has succeeded."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def is_in_backward() -> bool:
    try:
        after_backward(lambda: None)
    except RuntimeError:  # torch 1.13 has no other way to tell.
        return False
    return True


def arguments_of(operator: Any) -> list[Any]:
    """The declared arguments of an ATen operator, each with ``name`` and ``default_value``."""
    return operator._schema.arguments


# What a thread has switched on.


def is_compiling() -> bool:
    return TORCH_VERSION >= (2, 3) and torch.compiler.is_compiling()


def is_in_compiler() -> bool:
    """Whether this thread is compiling a function, in any of the compiler's phases."""
    guards = sys.modules.get("torch._guards") if TORCH_VERSION >= (2, 3) else None
    return guards is not None and guards.CompileContext.try_get() is not None


def compiled_backwards_collide() -> bool:
    """Whether two GPUs' threads could enter one ``contextvars`` context, which Python refuses.

    In torch 2.11 to 2.13, all the compiled nodes of a backward share one.
    """
    utils = sys.modules.get("torch._dynamo.utils") if (2, 10) < TORCH_VERSION < (2, 14) else None
    return utils is not None and bool(utils.counters.get("aot_autograd"))


def copy_backward_context(*_: Any) -> None:
    """As a node's pre-hook, this gives the node a context of its own."""
    if torch._C._is_key_in_tls("context"):
        shared = torch._C._get_obj_in_tls("context")
        torch._C._stash_obj_in_tls("context", None if shared is None else shared.copy())


def rpc_is_started() -> bool:
    rpc = torch.distributed.rpc
    return rpc.is_available() and rpc._is_current_rpc_agent_set()


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast casts to on this kind of device, or None if it is off."""
    if TORCH_VERSION >= (2, 4):
        on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if on else None
    if device_type == "cpu" and torch.is_autocast_cpu_enabled():
        return torch.get_autocast_cpu_dtype()
    if device_type == "cuda" and torch.is_autocast_enabled():
        return torch.get_autocast_gpu_dtype()
    return None


def _function_modes() -> list[Any]:
    return [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]


def _is_device_mode(mode: Any) -> bool:
    return type(mode).__name__ == "DeviceContext"


def default_device() -> torch.device | None:
    """The device set by ``torch.set_default_device`` or ``with torch.device(...)``, if any."""
    return next(
        (mode.device for mode in reversed(_function_modes()) if _is_device_mode(mode)), None
    )


@contextmanager
def using_default_device(device: torch.device) -> Iterator[None]:
    # `with device:` also writes a process-wide variable, which threads would leave wrong.
    torch._C._push_on_torch_function_stack(sys.modules["torch.utils._device"].DeviceContext(device))
    try:
        yield
    finally:
        torch._C._pop_torch_function_stack()


def push_dispatch_mode(undo: Undo, mode: TorchDispatchMode) -> None:
    # `with mode:` also writes process-wide flags, which threads would leave wrong.
    undo.later(_pop_dispatch_modes, torch._C._len_torch_dispatch_stack())
    torch.utils._python_dispatch._push_mode(mode)


def _pop_dispatch_modes(depth: int) -> None:
    if torch._C._len_torch_dispatch_stack() > depth:
        torch.utils._python_dispatch._pop_mode()


def push_function_modes(undo: Undo, modes: Sequence[TorchFunctionMode]) -> None:
    undo.later(_set_function_modes, torch._C._len_torch_function_stack(), ())
    for mode in modes:
        overrides._push_mode(mode)


def suspend_function_modes(undo: Undo, modes: Sequence[TorchFunctionMode]) -> None:
    """Take ``modes`` off this thread's stack, unless the model has put one of its own on top."""
    depth = torch._C._len_torch_function_stack()
    if modes and depth and torch._C._get_function_stack_at(depth - 1) is modes[-1]:
        undo.later(_set_function_modes, depth - len(modes), modes)
        _set_function_modes(depth - len(modes), ())


def _set_function_modes(depth: int, modes: Sequence[TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack() > depth:
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


def keep_backward_in_thread(undo: Undo) -> None:
    """Make backward run in the thread that asks for it, not in autograd's own for each GPU."""
    if TORCH_VERSION >= (2, 3):
        undo.later(torch._C._set_multithreading_enabled, torch._C._is_multithreading_enabled())
        torch._C._set_multithreading_enabled(False)


# Each is a reader and a writer. All but the last change which tensors a forward saves.
_KERNEL_CHOICES = [
    (getattr(torch._C, reader), getattr(torch._C, writer))
    for reader, writer in (
        *(
            (f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}")
            for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
        ),
        ("_get_sdp_priority_order", "_set_sdp_priority_order"),
        ("_get_cudnn_enabled", "_set_cudnn_enabled"),
        ("_get_mkldnn_enabled", "_set_mkldnn_enabled"),
        ("get_default_dtype", "_set_default_dtype"),
    )
    if hasattr(torch._C, reader)
]


def kernel_choices() -> tuple[Any, ...]:
    """What ``sdpa_kernel``, ``cudnn.flags`` and their like have set, for the whole process."""
    return tuple([read() for read, _ in _KERNEL_CHOICES])


def set_kernel_choices(choices: tuple[Any, ...]) -> None:
    for (read, write), choice in zip(_KERNEL_CHOICES, choices, strict=True):
        if read() != choice:
            write(choice)


def is_transformed() -> bool:
    """Whether ``torch.func`` or ``torch.jit.trace`` is at work; neither allows recomputation."""
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def is_exporting() -> bool:
    """Whether ``torch.jit.trace`` or ``torch.export`` is recording a graph."""
    compiler = getattr(torch, "compiler", None)
    return torch.jit.is_tracing() or getattr(compiler, "is_exporting", bool)()


def observer() -> str:
    """What watches this thread's operators, and would miss another thread's; empty if nothing."""
    if is_transformed():
        return "torch.func or torch.jit.trace"
    if is_profiling():
        return "torch.profiler"
    if torch._C._len_torch_dispatch_stack() or not all(map(_is_device_mode, _function_modes())):
        return "a dispatch or function mode"
    return "a saved-tensor hook" if has_saved_tensors_hooks() else ""


def current_saved_tensors_hooks() -> Any:
    """This thread's pack and unpack hooks, or None. It needs ``READS_SAVED_TENSORS_HOOKS``."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def push_saved_tensors_hooks(undo: Undo, pack: Any, unpack: Any) -> None:
    undo.later(_pop_saved_tensors_hooks, pack)
    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def _pop_saved_tensors_hooks(pack: Any) -> None:
    if (hooks := current_saved_tensors_hooks()) and hooks[0] is pack:
        torch._C._autograd._pop_saved_tensors_default_hooks()


def has_saved_tensors_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("probe"):
            return False
    except RuntimeError:  # Hooks are active, and there is no other public way to tell.
        return True


@contextmanager
def without_dispatch_modes() -> Iterator[None]:
    """Hide this thread's operators from its dispatch modes."""
    stack = torch.utils._python_dispatch
    modes = [stack._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            stack._push_mode(mode)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide this thread's operators from all modes, and from the subclasses of their tensors."""
    with torch._C.DisableTorchFunction(), without_dispatch_modes():
        yield


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for kind in {"cpu", accelerator.kind()}:
            if autocast_dtype(kind) is not None:
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def running_eagerly() -> AbstractContextManager[Any]:
    """Run compiled functions as plain Python, so that they are not compiled for other sizes."""
    is_possible = "torch._dynamo" in sys.modules and TORCH_VERSION >= (2, 6)
    return torch.compiler.set_stance("force_eager") if is_possible else nullcontext()


def uncompiled(function: Any) -> Any:
    """The module or function inside ``torch.compile``, if this is one; else itself."""
    if isinstance(function, nn.Module):
        return getattr(function, COMPILED_CHILD, function)
    return getattr(function, "__dict__", {}).get("_torchdynamo_orig_callable", function)


def is_in_compiled_code() -> bool:
    """Whether a compiled function has been entered since this package last called the user's."""
    frame: Any = sys._getframe(1) if "torch._dynamo" in sys.modules else None
    while frame and frame.f_globals.get("__name__", "").startswith("pipe_adapter."):
        frame = frame.f_back
    while frame and not (home := frame.f_globals.get("__name__", "")).startswith("pipe_adapter."):
        # `compiler.disable`, which `checkpoint` uses, has a wrapper there too.
        is_wrapper = frame.f_code.co_name == "compile_wrapper" or TORCH_VERSION < (2, 10)
        if home == "torch._dynamo.eval_frame" and is_wrapper:
            return True
        frame = frame.f_back
    return False


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep ``torch.compile`` out of ``function``, without the seconds that importing it costs."""
    return torch.compiler.disable(function) if is_compiling() else function


# Files and state dicts.

COMPILED_CHILD = "_orig_mod"


def load_file(path: Any, *, weights_only: bool, mmap: bool) -> Any:
    """``torch.load`` onto the CPU. Before torch 2.1 it reads the file in place of mapping it."""
    options: dict[str, Any] = {"mmap": mmap} if TORCH_VERSION >= (2, 1) else {}
    try:
        return torch.load(str(path), map_location="cpu", weights_only=weights_only, **options)
    except pickle.UnpicklingError as error:
        if "Unsupported operand 71" not in str(error):
            raise
    safe: Any = torch._weights_only_unpickler

    class Unpickler(safe.Unpickler):
        """torch 1.13's safe loader, with the one thing that it lacks: floats."""

        def __init__(self, file: Any, **kwargs: Any) -> None:
            super().__init__(file, **kwargs)
            start = file.tell()
            floats = {at: x for op, x, at in pickletools.genops(file) if op.name == "BINFLOAT"}
            file.seek(start)

            def read(size: int) -> bytes:
                while size == 1 and file.tell() in floats:
                    self.append(floats[file.tell()])
                    file.read(9)
                return file.read(size)

            self.read = read

    loader = SimpleNamespace(Unpickler=Unpickler, load=safe.load)
    inner: Any = torch.serialization  # That version's torch.load ignores `pickle_module`.
    try:
        with open(path, "rb") as file:
            if not inner._is_zipfile(file):
                return inner._legacy_load(file, "cpu", loader, encoding="utf-8")
            with inner._open_zipfile_reader(file) as archive:
                return inner._load(archive, "cpu", loader, encoding="utf-8")
    except RuntimeError as error:
        raise pickle.UnpicklingError(str(error)) from None


# Planning, which needs torch 2.3. These imports are slow, and older versions lack them.


@contextmanager
def meta_tensors() -> Iterator[None]:
    """Make new tensors meta tensors that claim a real device, so autocast and kernels follow it."""
    import logging

    from torch._subclasses import fake_tensor

    log = logging.getLogger(fake_tensor.__name__)  # It prints the errors that it also raises.
    before, log.disabled = log.disabled, True
    try:
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
            yield
    finally:
        log.disabled = before


def flop_counter() -> Callable[[Any, Any, Any, Any], int]:
    """torch's FLOP formulas, as a function of an operator, its arguments, keywords and result."""
    from torch.utils.flop_counter import FlopCounterMode

    formulas = {str(op): f for op, f in FlopCounterMode(display=False).flop_registry.items()}
    attention = "aten._scaled_dot_product_flash_attention"
    for suffix in ("", "_backward"):  # torch lists only the GPU's kernel.
        formulas.setdefault(f"{attention}_for_cpu{suffix}", formulas[attention + suffix])
    result = "out_val" if TORCH_VERSION >= (2, 4) else "out"

    def count(operator: Any, args: Any, kwargs: Any, output: Any) -> int:
        formula = formulas.get(str(operator._overloadpacket))
        return formula(*args, **kwargs, **{result: output}) if formula else 0

    return count


# What torch imports, taking a second or more, on the first use of a dispatch mode or an optimizer,
# and in the first backward that is given a gradient. Older versions lack them.
LATE_IMPORTS = ("torch._dynamo", "torch.fx.experimental.symbolic_shapes")


@contextmanager
def allowing_in_pickles(allowed: dict[str, Any]) -> Iterator[None]:
    """Let the safe loader rebuild these, each by its pickled name. Before torch 2.6 it cannot."""
    if TORCH_VERSION < (2, 6):
        yield
        return
    already = torch.serialization.get_safe_globals()  # Leaving would take these off the list too.
    entries: list[Any] = [(value, name) for name, value in allowed.items()]
    with torch.serialization.safe_globals([entry for entry in entries if entry not in already]):
        yield


# Process groups.


def timeout_of(group: Any) -> Any:
    """The timeout that ``group`` was made with, which new groups do not inherit; else None."""
    backend = group._get_backend(group._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", None)
