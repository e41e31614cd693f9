"""What stands behind a tensor: plain memory, a function transform's wrapper, or no data at all."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import features

_HAS_TORCHSCRIPT = features.find("jit.is_tracing") is not None


def _foreach(name: str) -> Callable[..., Any]:
    """The function of `torch.foreach`, or its private twin in a PyTorch from before that module."""

    def call(*args: Any, **kwargs: Any) -> Any:
        public = getattr(getattr(torch, "foreach", None), name, None)
        return (public or getattr(torch, f"_foreach_{name}"))(*args, **kwargs)

    return call


foreach_add, foreach_add_, foreach_sub_ = map(_foreach, ("add", "add_", "sub_"))
foreach_mul, foreach_mul_, foreach_div = map(_foreach, ("mul", "mul_", "div"))
foreach_copy_, foreach_maximum_, foreach_sqrt_ = map(_foreach, ("copy_", "maximum_", "sqrt_"))


def foreach_addcmul_(
    totals: list[Tensor], left: list[Tensor], right: list[Tensor], factors: list[float]
) -> None:
    keyword = "value" if features.find("foreach.addcmul_") else "scalars"
    _foreach("addcmul_")(totals, left, right, **{keyword: factors})


def reshaped_as_new(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view that autograd does not know for one."""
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
    """Whether `torch.func.functionalize` is at work, under which no autograd.Function can be applied."""
    features.TRANSFORMS.require()
    kinds = [interpreter.key() for interpreter in torch._C._functorch.get_interpreter_stack() or ()]
    return torch._C._functorch.TransformType.Functionalize in kinds


def dispatch_mode_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def derivatives_are_transformed() -> bool:
    """Whether torch.func or forward mode is at work."""
    return transforms_active() or torch.autograd.forward_ad._current_level >= 0


def operations_are_watched() -> bool:
    """Whether a tracer, a transform or forward mode would miss work done outside PyTorch."""
    return dispatch_mode_active() or derivatives_are_transformed() or is_jit_tracing()


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether the values are exactly what lies at `data_ptr()`: not lazily negated, batched, fake, ..."""
    return torch._C._dispatch_keys(tensor).raw_repr() in _plain_key_sets()


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor below all of torch.func's wrappers, with the dimensions that vmap hides."""
    while _is_wrapper(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def requires_grad_at_any_level(tensor: Tensor) -> bool:
    """Under vmap, `requires_grad` is False even for a batch of tensors that do."""
    while not tensor.requires_grad and _is_wrapper(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def one_per_sample(tensor: Tensor) -> Tensor:
    """The tensor, batched by every vmap that runs inside its differentiation.

    The gradient of a tensor that the samples share is summed over them before a backward function sees it.
    """
    features.TRANSFORMS.require()
    inner, lowest = tensor, math.inf
    while _is_wrapper(inner):
        lowest = torch._C._functorch.maybe_get_level(inner) if inner.requires_grad else lowest
        inner = torch._C._functorch.get_unwrapped(inner)
    for interpreter in torch._C._functorch.get_interpreter_stack() or ():
        level = interpreter.level()
        if interpreter.key() == torch._C._functorch.TransformType.Vmap and (
            inner.requires_grad or level > lowest
        ):
            size = torch._C._functorch.CVmapInterpreterPtr(interpreter).batchSize()
            with torch._C._DisableFuncTorch():
                batch = torch._C._functorch._add_batch_dim(
                    torch.ones(size, dtype=torch.bool, device=tensor.device), 0, level
                )
            tensor = torch.where(batch, tensor, tensor)
    return tensor


def has_values(tensor: Tensor) -> bool:
    """False for the stand-ins that tracers use, and for a batch of `is_grads_batched`."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and not tensor.is_meta
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def is_readable(tensor: Tensor) -> bool:
    """Whether its values can become Python numbers without a wait, and with no graph or trace losing them."""
    return (
        tensor.is_cpu
        and not (tensor.requires_grad or operations_are_watched() or torch.compiler.is_compiling())
        and has_values(tensor)
    )


def _is_wrapper(tensor: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(tensor) or torch._C._functorch.is_gradtrackingtensor(tensor)


@functools.cache
def _plain_key_sets() -> frozenset[int]:
    key_sets = []
    for inference in (False, True):
        with torch.inference_mode(inference):
            key_sets.append(torch._C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr())
    return frozenset(key_sets)
