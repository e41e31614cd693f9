"""The declaration that the loss is scaled, so that rules inside backprop can act on the true gradient."""

import contextlib
import dataclasses
import functools
import operator
import warnings
from collections.abc import Generator, Iterator

import torch
from torch import Tensor
from torch.amp import GradScaler

from gradvalve import checks, interrupts
from gradvalve._torch import amp, features
from gradvalve._torch.backward import running_node
from gradvalve._torch.dynamo import is_exporting
from gradvalve._torch.operators import opaque_operator
from gradvalve._torch.weak import WeakIdDict
from gradvalve.kernels import capture
from gradvalve.kernels.numerics import moved, widest_dtype

# The constants that were given as Python numbers. Nobody changes those, so a CUDA graph may keep their values.
_numbers: WeakIdDict[bool] = WeakIdDict()


@dataclasses.dataclass(frozen=True)
class LossScale:
    """A product of constants and of GradScalers' live scales."""

    constants: tuple[Tensor, ...] = ()
    scalers: tuple[GradScaler, ...] = ()
    # Separate from `scalers`, since in an operator's arguments a scaler's scale becomes one of the constants.
    has_scaler: bool = False

    def factors(self) -> list[Tensor]:
        return [*self.constants, *[amp.live_scale(scaler) for scaler in self.scalers]]

    def value(self, device: torch.device | None = None) -> Tensor:
        """The product, on this device. By default that is the CPU only if all factors are there."""
        factors = self.factors()
        device = device or next((x.device for x in factors if not x.is_cpu), torch.device("cpu"))
        parts = [moved(x, device) for x in factors if not x.is_cpu]
        if on_host := [x for x in factors if x.is_cpu]:
            parts.append(_product_on(device, on_host))
        return functools.reduce(operator.mul, parts) if parts else torch.ones((), device=device)


def _product_on(device: torch.device, on_host: list[Tensor]) -> Tensor:
    product = functools.reduce(operator.mul, on_host)
    if capture.is_capturing(device) and all(_numbers.get(x) for x in on_host):
        return torch.full((), product.item(), dtype=widest_dtype(device), device=device)
    capture.refuse(device, "This loss scale", *capture.ON_THE_CPU)
    return moved(product, device)


SCHEMA = "Tensor[] scale, bool declared, bool has_scaler"


def encode(scale: LossScale | None) -> tuple[list[Tensor], bool, bool]:
    """As the arguments of an operator."""
    return ([], False, False) if scale is None else (scale.factors(), True, scale.has_scaler)


def decode(factors: list[Tensor], is_declared: bool, has_scaler: bool) -> LossScale | None:
    return LossScale(tuple(factors), has_scaler=has_scaler) if is_declared else None


class _Process:
    """The declarations in force. They are not thread-local, since autograd's own threads must see them."""

    def __init__(self) -> None:
        self.lasting: LossScale | None = None  # From `set_loss_scale`.
        # The open `loss_scale` blocks, each with the autograd node that was running when it began, if any.
        self.blocks: list[tuple[LossScale, object]] = []
        self.current: LossScale | None = None
        self.warned = False
        # A dummy mutated argument of `guard_replay`, so that dead-code elimination keeps the call.
        self.dummy = torch.zeros((), device="cpu")

    def close(self, block: LossScale) -> None:
        self.blocks = [other for other in self.blocks if other[0] is not block]
        self.refresh()

    def refresh(self) -> None:
        self.current = _product([self.lasting, *(block for block, _ in self.blocks)])


def _product(declarations: list[LossScale | None]) -> LossScale | None:
    parts = [part for part in declarations if part is not None]
    constants = tuple(constant for part in parts for constant in part.constants)
    # One scaler declared twice, as by a script and its trainer, still multiplies the loss once.
    scalers = tuple({id(scaler): scaler for part in parts for scaler in part.scalers}.values())
    return LossScale(constants, scalers, bool(scalers)) if parts else None


_process = _Process()
_AT_ENTRY = "gradvalve_loss_scale"  # On a reentrant checkpoint's node: the declaration at its forward pass.


def loss_scale(scale: GradScaler | float | Tensor) -> contextlib.AbstractContextManager[None]:
    """Declares, for the forward passes in this block, what the loss will be multiplied by.

    Rules inside backprop then act on the true gradient. Under a `GradScaler` they also let non-finite
    values through, so that it still skips the step. Nested declarations multiply, and hold in every thread.

    >>> x = torch.ones((), requires_grad=True)
    >>> with gv.loss_scale(1024):
    ...     loss = 5 * gv.hook(gv.ClipValue(1), x)
    >>> (1024 * loss).backward()
    >>> x.grad / 1024
    tensor(1.)
    """
    if torch.compiler.is_dynamo_compiling():
        return _traced_block(scale)
    return interrupts.Block(lambda: _block(scale))


def _block(scale: GradScaler | float | Tensor) -> Generator[None, None, None]:
    block = _declaration(scale)
    node = None
    if not torch.compiler.is_compiling():
        declared()  # Records the outer declaration on any reentrant checkpoint around this block.
        node = running_node()
    try:
        _process.blocks.append((block, node))
        _process.refresh()
        yield
        _process.close(block)
    finally:
        _process.close(block)  # Again, since Ctrl-C may have cut the first call short.


_traced_block = contextlib.contextmanager(_block)


def set_loss_scale(scale: GradScaler | float | Tensor | None) -> None:
    """Declares the loss scale until the next call; `None` withdraws it. `loss_scale` blocks multiply it.

    >>> gv.set_loss_scale(torch.amp.GradScaler("cpu"))
    >>> gv.set_loss_scale(None)
    """
    try:
        _process.lasting = None if scale is None else _declaration(scale)
        _process.refresh()
    finally:
        _process.refresh()  # Again, since Ctrl-C may have cut the first call short.


@contextlib.contextmanager
def only(scale: LossScale | None) -> Iterator[None]:
    """Puts an earlier result of `declared` in the place of all declarations, for the block."""
    before = _process.lasting, _process.blocks
    try:
        _process.lasting, _process.blocks = scale, []
        _process.refresh()
        yield
    finally:
        _process.lasting, _process.blocks = before
        _process.refresh()


def declared() -> LossScale | None:
    """The declaration that a forward pass should capture now."""
    current = _process.current
    if torch.compiler.is_compiling():
        if _process.blocks and not torch.is_grad_enabled() and not is_exporting():
            _guard_replay(_process.dummy)
        return current
    if features.LOSS_SCALE.problem():  # Then nothing can have been declared.
        return None
    # Reentrant checkpointing replays a forward pass during backward, when its block may have ended.
    if hasattr(node := running_node(), _AT_ENTRY):
        inside = [block for block, began_in in _process.blocks if began_in is node]
        current = _product([getattr(node, _AT_ENTRY), *inside])
    if not torch.is_grad_enabled():
        for context in amp.enclosing_function_contexts():
            vars(context).setdefault(_AT_ENTRY, current)
    return current


def _guard_replay_now(dummy: Tensor) -> None:
    """Compiled code reads only the current declaration, so a checkpoint must replay it under the same one."""
    declared()
    for context in amp.enclosing_function_contexts():
        context.register_prehook(functools.partial(_require_same, getattr(context, _AT_ENTRY, None)))


def _require_same(expected: LossScale | None, _: object) -> None:
    then, now = (s and (s.scalers, [c.tolist() for c in s.constants]) for s in (expected, _process.current))
    if then != now:
        raise RuntimeError(
            "A checkpoint is about to run compiled code again, outside the loss_scale block that it first ran in. "
            "Call backward() inside that block, or declare the scale with gv.set_loss_scale."
        )


_GUARD_SCHEMA = "(Tensor(a!) anchor) -> ()"
_guard_replay = opaque_operator("guard_replay", _GUARD_SCHEMA, _guard_replay_now, lambda _: None)


def warn_of_undeclared_float16() -> None:
    if not _process.warned:
        _process.warned = True
        warnings.warn(
            "A gradvalve rule met a float16 gradient inside backprop, and no loss scale is declared. If a "
            "GradScaler multiplies the loss, the rule is acting on the scaled gradient: call "
            "gv.set_loss_scale(scaler). If nothing scales it, say so with gv.set_loss_scale(1).",
            RuntimeWarning,
            stacklevel=2,
        )


def _declaration(scale: GradScaler | float | Tensor) -> LossScale:
    features.LOSS_SCALE.require()
    if isinstance(scale, GradScaler):
        if not scale.is_enabled():
            return LossScale()
        amp.create_scale(scale)
        return LossScale(scalers=(scale,), has_scaler=True)
    example = "loss_scale(scaler) or loss_scale(1024)"
    value = checks.number("The loss scale", scale, "finite and positive", example)
    if isinstance(value, Tensor):
        return LossScale((value.detach(),))
    # As a tensor it is an input of compiled code, and another value needs no recompile.
    constant = torch.tensor(value, dtype=torch.float64, device="cpu")
    if not torch.compiler.is_compiling():
        _numbers[constant] = True
    return LossScale((constant,))
