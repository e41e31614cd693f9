"""What a compiled scan needs of Dynamo, make_fx and Inductor, none of which is imported until then."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from gradvalve._torch.compiling import constant_to_dynamo

Result = TypeVar("Result")

CAST = torch.ops.aten._to_copy.default
# Operations that need their input's strides to suit, where `reshape` would copy.
RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
# A step may draw random numbers, so a compiler must not run the loop twice or merge two. It also allocates memory.
LOOP_TAGS = (torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe)

_thread = threading.local()


def traced_as_subgraph(wrapper: Callable[[Any], Any], body: Callable[[], Any]) -> Any:
    """Under Dynamo, `body` becomes a graph module of its own, and `wrapper(module)` is run in its place."""
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

    return dynamo_bypassing_wrapper(wrapper, body)


@contextlib.contextmanager
def capturing(most_traces: int) -> Iterator[None]:
    """Dynamo's settings for a step. By default it would not notice a hook that a module gets after the trace."""
    config: Any = torch._dynamo.config
    before = config.recompile_limit, config.skip_nnmodule_hook_guards
    try:
        config.recompile_limit, config.skip_nnmodule_hook_guards = max(before[0], most_traces), False
        yield
    finally:
        config.recompile_limit, config.skip_nnmodule_hook_guards = before


@constant_to_dynamo
def python_draws() -> int:
    """How many calls of the module `random` Dynamo has met in this trace. It makes each once, ahead of the graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return len(InstructionTranslator.current_tx().output.random_calls)


@constant_to_dynamo
def fill_kl_cache() -> None:
    """Dynamo cannot trace `kl_divergence` for a pair of distributions that is not yet in its cache."""
    names = vars(torch.distributions.kl)
    names.get("_KL_MEMOIZE", {}).update(names.get("_KL_REGISTRY", {}))


def too_many_traces() -> type[Exception]:
    return torch._dynamo.exc.FailOnRecompileLimitHit


def tracing_errors() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def data_dependent_errors() -> tuple[type[Exception], ...]:
    fake = torch._subclasses.fake_tensor
    return fake.DataDependentOutputException, fake.DynamicOutputShapeException


def reason_of(error: Exception) -> str:
    """Dynamo's headline and explanation, and the user's line. The rest of its message is advice on Dynamo."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    explanation = [line.removeprefix("Explanation: ") for line in lines if line.startswith("Explanation: ")]
    frames = [frame for frame in getattr(error, "real_stack", None) or () if not _is_library(frame.filename)]
    place = [f"It is at {frames[-1].filename}:{frames[-1].lineno}"] if frames else []
    return ". ".join(part.rstrip(".") for part in [*lines[:1], *explanation[:1], *place])


def _is_library(path: str) -> bool:
    return path.startswith((torch.__path__[0], __file__.rpartition("_torch")[0]))


def is_tracing_a_step() -> bool:
    return getattr(_thread, "is_tracing", False)


def on_fake_tensors(run: Callable[[], Result]) -> Result:
    """Calls it on a new thread, which has none of the caller's grad mode, autocast, modes or saved-tensor hooks."""

    def on_thread() -> Result:
        _thread.is_tracing = True
        with torch._subclasses.fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
            return run()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(on_thread).result()


def to_aten(function: Callable[..., Any], *examples: Any) -> fx.GraphModule:
    """A graph of the function's ATen operations, which writes to no tensor but its inputs."""
    from torch.fx.experimental.proxy_tensor import make_fx

    flat = [tensor for group in examples for tensor in group]

    def of_flat(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        return function(*([next(remaining) for _ in group] for group in examples))

    with torch.autograd.set_multithreading_enabled(False):
        module = make_fx(of_flat, tracing_mode="fake")(*flat)
    if any(writes(node.target) for node in module.graph.nodes):
        module = make_fx(torch.func.functionalize(module), tracing_mode="fake")(*flat)
    return module


def writes(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Of a call of an operator, with the defaults."""
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    given = {parameter.name: value for parameter, value in zip(parameters, node.args, strict=False)}
    return {**{parameter.name: parameter.default_value for parameter in parameters}, **given, **node.kwargs}


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill their memory once, in any order."""
    return tensor.permute(sorted(range(tensor.ndim), key=lambda d: -tensor.stride()[d])).is_contiguous()


def compiled(module: fx.GraphModule, examples: list[Tensor]) -> Callable[[list[Tensor]], Any]:
    """Inductor's own function for the graph, without AOTAutograd's wrappers. It empties the list that it is given."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    found: list[Any] = []

    def keep(*args: Any, **kwargs: Any) -> Any:
        found.append(result := compile_fx_inner(*args, **kwargs))
        return result

    options = {
        "size_asserts": False,
        "alignment_asserts": False,
        "triton.cudagraphs": False,
        "freezing": False,
        # Or a reduction may run on more threads than it has partial sums for, once their number is raised.
        "cpp.threads": torch.get_num_threads(),
    }
    with (
        torch.no_grad(),
        config.patch(enable_autograd_cache=False),
        torch._guards.tracing(None),
    ):
        compile_fx(copy.deepcopy(module), [x.detach() for x in examples], keep, options)
    return found[0].current_callable


@contextlib.contextmanager
def as_outside_operators(is_grad_enabled: bool) -> Iterator[None]:
    """Inside an operator's kernel the dispatcher may skip autograd, vmap and lazy conjugation. This ends that."""
    with (
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(*_default_keys()),
        torch.set_grad_enabled(is_grad_enabled),
    ):
        yield


@functools.cache
def _default_keys() -> tuple[Any, Any]:
    with ThreadPoolExecutor(1) as pool:
        getters = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
        return pool.submit(getters[0]).result(), pool.submit(getters[1]).result()


def autocast_disabled() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


class RandomState:
    """Of the CPU and of these devices, as of now."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._cpu = torch.get_rng_state()
        others = [device for device in devices if device.type not in ("cpu", "meta")]
        self._others = {device: torch.get_device_module(device).get_rng_state(device) for device in others}

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)
