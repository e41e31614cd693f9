"""What is behind a tensor (plain memory, a wrapper of torch.func, no data at all), and which transforms are on."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from gradvalve._torch import features
from gradvalve._torch.nodes import Node

_HAS_TORCHSCRIPT = features.find("jit.is_tracing") is not None
_is_nested = operator.attrgetter("is_nested")


def foreach_function(name: str) -> Callable[..., Any]:
    """The function of `torch.foreach`, or its private form in a PyTorch from before that module."""
    return getattr(getattr(torch, "foreach", None), name, None) or getattr(torch, f"_foreach_{name}")


def _foreach(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return foreach_function(name)(*args, **kwargs)

    return call


foreach_add, foreach_add_, foreach_sub_ = map(_foreach, ("add", "add_", "sub_"))
foreach_mul, foreach_mul_, foreach_div = map(_foreach, ("mul", "mul_", "div"))
foreach_copy_, foreach_maximum_, foreach_sqrt_ = map(_foreach, ("copy_", "maximum_", "sqrt_"))
foreach_clamp_min_, foreach_clamp_max_, foreach_norm = map(_foreach, ("clamp_min_", "clamp_max_", "norm"))


def foreach_addcmul_(totals: list[Tensor], a: list[Tensor], b: list[Tensor], factors: list[float]) -> None:
    keyword = "value" if features.find("foreach.addcmul_") else "scalars"
    _foreach("addcmul_")(totals, a, b, **{keyword: factors})


def unsafe_view(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view that autograd treats as a new tensor, so that the user may write to it in place."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def assert_on_device(condition: Tensor, message: str) -> None:
    features.DEVICE_ASSERTS.require()
    torch._assert_async(condition, message)


def is_jit_tracing() -> bool:
    """torch 2.16 has dropped `torch.jit.trace`, and the rest of TorchScript may follow."""
    return _HAS_TORCHSCRIPT and torch.jit.is_tracing()


def transforms_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is active, under which no autograd.Function can be applied."""
    features.TRANSFORMS.require()
    kinds = [interpreter.key() for interpreter in torch._C._functorch.get_interpreter_stack() or ()]
    return torch._C._functorch.TransformType.Functionalize in kinds


def dispatch_mode_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def derivatives_are_transformed() -> bool:
    """Whether torch.func or forward mode is active."""
    return transforms_active() or torch.autograd.forward_ad._current_level >= 0


def operations_are_traced() -> bool:
    """Whether a tracer, a transform or forward mode would miss work done outside PyTorch."""
    return dispatch_mode_active() or derivatives_are_transformed() or is_jit_tracing()


def may_batch() -> bool:
    """Whether tensors may be packed into shared buffers and changed there.

    A dispatch mode that only watches, as a profiler's does, sees that work. One in a backward pass may be following
    masks, and would lose them.
    """
    if features.BATCHING.problem() or derivatives_are_transformed() or is_jit_tracing():
        return False
    return not dispatch_mode_active() or torch._C._current_graph_task_id() == -1


def untransformed() -> contextlib.AbstractContextManager[Any]:
    """Lets a function under torch.func write to a tensor from outside it."""
    return torch._C._DisableFuncTorch()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hides work from dispatch modes and torch.func, such as a question to the device that is no part of a graph."""
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


@contextlib.contextmanager
def random_state_restored(devices: set[torch.device]) -> Iterator[None]:
    """Of the CPU and of these devices."""
    with contextlib.ExitStack() as forks:
        for device in devices | {torch.device("cpu")}:
            others = [] if device.type == "cpu" else [device]
            forks.enter_context(torch.random.fork_rng(others, device_type=device.type))
        yield


def plain_addresses(tensors: list[Tensor]) -> list[int] | None:
    """Each real tensor's `data_ptr()`, or None unless a kernel can read all their values there, by their strides.

    It cannot if one is sparse, nested, batched, fake, lazily negated or of a subclass with operations of its own,
    or if its storage has been freed. This runs on every tensor at every step, so its loops stay in C.
    """
    if not all(map(_is_plain_type, set(map(type, tensors)))):
        return None
    try:
        addresses = list(map(Tensor.data_ptr, tensors))
        # Freed storage, as FSDP leaves it, gives an address that is only the tensor's offset.
        if min(addresses) <= 8 * max(map(Tensor.storage_offset, tensors)) and any(
            tensor.numel() and not tensor.untyped_storage().data_ptr() for tensor in tensors
        ):
            return None
    except RuntimeError:  # It has no memory of its own.
        return None
    return None if any(map(Tensor.is_neg, tensors)) or any(map(_is_nested, tensors)) else addresses


def contiguous_addresses(tensors: Sequence[Any]) -> list[int] | None:
    """A quicker `plain_addresses`, for a few gradients. It takes only contiguous tensors of no subclass."""
    addresses = []
    try:
        for tensor in tensors:
            if (
                type(tensor) is not Tensor
                or not tensor.is_contiguous()
                or tensor.is_neg()
                or tensor.is_nested
            ):
                return None
            addresses.append(address := tensor.data_ptr())
            if address <= 8 * tensor.storage_offset():  # Its storage is empty or has been freed.
                return None
    except RuntimeError:  # It is sparse, or has no memory of its own.
        return None
    return addresses


def are_plain(tensors: list[Tensor]) -> bool:
    """Whether `as_strided` reaches the values of all. Unlike `plain_addresses`, it holds for meta tensors."""
    if not (all(map(_is_plain_type, set(map(type, tensors)))) and all(map(torch._C._has_storage, tensors))):
        return False
    return not any(any(map(test, tensors)) for test in (_is_nested, Tensor.is_neg, Tensor._is_zerotensor))


@functools.cache
def _is_plain_type(kind: type) -> bool:
    own = [vars(base) for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__]
    return not any("__torch_function__" in names or "__torch_dispatch__" in names for names in own)


def batched_per_sample(tensor: Tensor) -> Tensor:
    """The tensor, batched by every vmap that runs inside its differentiation.

    The gradient of a tensor that the samples share is summed over them before a backward function sees it.
    """
    features.TRANSFORMS.require()
    *wrappers, inner = transform_levels(tensor)
    levels = [torch._C._functorch.maybe_get_level(x) for x in wrappers if x.requires_grad]
    lowest = 0 if inner.requires_grad else min(levels, default=math.inf)
    for interpreter in torch._C._functorch.get_interpreter_stack() or ():
        if interpreter.key() == torch._C._functorch.TransformType.Vmap and interpreter.level() > lowest:
            size = torch._C._functorch.CVmapInterpreterPtr(interpreter).batchSize()
            with torch._C._DisableFuncTorch():
                ones = torch.ones(size, dtype=torch.bool, device=tensor.device)
                batch = torch._C._functorch._add_batch_dim(ones, 0, interpreter.level())
            tensor = torch.where(batch, tensor, tensor)
    return tensor


def has_values(tensor: Tensor) -> bool:
    """False for the fake and meta tensors that tracers use, and for a batch of `is_grads_batched`."""
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    return is_ordinary and not torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether its values can become Python numbers without a wait, and with no graph or trace losing them."""
    is_recorded = tensor.requires_grad or operations_are_traced() or torch.compiler.is_compiling()
    return tensor.is_cpu and not is_recorded and has_values(tensor)


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # Inference tensors count no writes.
        return 0


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """None unless the tensor's elements can be read from it by their strides."""
    if not torch._C._has_storage(tensor) or tensor.is_nested or tensor.is_meta or tensor._is_zerotensor():
        return None
    return tensor.untyped_storage()


def is_plain(value: Any) -> bool:
    """Whether it is a tensor of no subclass for which `storage_of` is not None, without the cost of that call."""
    if type(value) is not Tensor or not torch._C._has_storage(value):
        return False
    return not (value.is_nested or value.is_meta or value._is_zerotensor())


def is_in_memory(value: Any) -> bool:
    """Whether it is a plain tensor or parameter whose storage has not been freed, as FSDP does between the passes."""
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return (storage := storage_of(value)) is not None and storage.nbytes() > 0


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.fake_tensor.FakeTensor)


def is_symbolic(tensor: Tensor) -> bool:
    """Whether it is a compiler's stand-in: it has no values to branch on, and its sizes may be symbols."""
    return type(tensor) is not Tensor and isinstance(tensor, _symbolic_types())


@functools.cache
def _symbolic_types() -> tuple[type, ...]:
    return torch._subclasses.fake_tensor.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor


def is_dispatch_subclass(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass that turns its operations into others, as DTensor does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def plain_tensors(tensor: Tensor, *, symbolic: bool = False) -> Iterator[Tensor]:
    """The ordinary tensors that hold the values of a possibly wrapped one, or with `symbolic` stand in for them."""
    tensor, level = transform_levels(tensor)[-1], 0
    while torch._C._functorch.is_legacy_batchedtensor(tensor):  # From is_grads_batched.
        tensor = torch._remove_batch_dim(tensor, level := level + 1, 1, 0)
    if not is_dispatch_subclass(tensor) or (symbolic and is_symbolic(tensor)):
        yield tensor
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from plain_tensors(inner, symbolic=symbolic)


def transform_levels(tensor: Tensor) -> list[Tensor]:
    """The tensor, then what each of torch.func's wrappers holds. The last has the dimensions that vmap hides."""
    levels = [tensor]
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        levels.append(tensor := torch._C._functorch.get_unwrapped(tensor))
    return levels


def samples_first(tensor: Tensor) -> Tensor:
    """The tensor without torch.func's wrappers. The dimensions that vmap hides come first, the outermost leading."""
    *wrappers, inner = transform_levels(tensor)
    if torch._C._functorch.is_legacy_batchedtensor(inner):  # From is_grads_batched.
        inner = next(plain_tensors(inner))
    if not wrappers:
        return inner
    features.TRANSFORMS.require()
    visible, hidden = list(range(inner.ndim)), []
    for wrapper in reversed(wrappers):
        if (dim := torch._C._functorch.maybe_get_bdim(wrapper)) >= 0:
            hidden.append(visible.pop(dim))
    with untransformed():
        return inner.permute(*hidden, *visible) if hidden else inner


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def node_of(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view whose base has changed in a way that autograd refuses.
        return None


def is_known_equal(first: Any, second: Any) -> bool:
    """Compares two sizes that may be symbols, without making compiled code depend on the outcome."""
    if isinstance(equal := first == second, bool):
        return equal
    return torch.fx.experimental.symbolic_shapes.statically_known_true(equal)


def has_fast_bfloat16_products(device: torch.device) -> bool:
    """False for a CPU on which oneDNN has no bfloat16 kernels, so that PyTorch multiplies with a plain loop."""
    return device.type != "cpu" or getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", bool)()


def buffer_table(module: Any) -> dict[str, Any]:
    return module._buffers
