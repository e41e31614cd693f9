"""Lists of parameters: those that a user passes, those that an optimizer holds, and the ones that rules refuse."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradvalve._torch import parallel
from gradvalve._torch.optimizers import companion
from gradvalve.engine import shards, storage
from gradvalve.engine.built_in import BuiltIn
from gradvalve.engine.flow import Flow
from gradvalve.engine.rule import Rule
from gradvalve.kernels.program import span
from gradvalve.rules import AGC, ClipNorm, ClipRMS, ClipValue, NanToNum, Normalize, Record, Scale
from gradvalve.rules.functions import Each

Parameters = torch.nn.Module | Tensor | Iterable[Tensor]
# The moments and other state of torch.optim's optimizers and of a chain.
SHAPED_LIKE_THE_WEIGHT = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg"}
SHAPED_LIKE_THE_WEIGHT |= {"grad_avg", "sum", "exp_inf", "acc_delta", "ax", "prev"}
_BY_ELEMENT = (ClipValue, Scale, NanToNum)


class Member(NamedTuple):
    """A parameter, with its number in the optimizer's `state_dict` and its group."""

    number: int
    weight: Tensor
    group: dict[str, Any]


def listed(parameters: Parameters, place: str) -> list[Tensor]:
    """Each parameter once, however often it is tied."""
    if isinstance(parameters, torch.nn.Module):
        parameters = parameters.parameters()
    if not isinstance(parameters, Iterable):
        raise TypeError(f"{place} takes parameters, not {type(parameters).__name__}. Pass the model.")
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not tensors:
        raise ValueError(
            f"{place} was given no parameters. An iterator such as model.parameters() can be read only once: "
            "pass the model itself, or a list."
        )
    for kind in set(map(type, tensors)):
        if not issubclass(kind, Tensor):
            raise TypeError(
                f"{place} takes parameters, but was given a {kind.__name__} among them. "
                "Pass the model, or model.parameters()."
            )
    return list({id(tensor): tensor for tensor in tensors}.values())


def members(optimizer: Optimizer) -> list[Member]:
    found: dict[int, Member] = {}
    pairs = ((weight, group) for group in optimizer.param_groups for weight in group["params"])
    for number, (weight, group) in enumerate(pairs):
        if id(weight) not in found:
            found[id(weight)] = Member(number, weight, group)
    return list(found.values())


def has_known_class(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith(("torch.optim.", "gradvalve."))


def is_standard(optimizer: Optimizer) -> bool:
    """Whether it runs no code but PyTorch's and ours. Then its state is known, and it calls a closure first."""
    return has_known_class(optimizer) and getattr(optimizer, "_python_steps", None) is None


def trainable(members: list[Member]) -> list[Tensor]:
    """A lazy module's parameter that is yet to be given its shape is left out."""
    return [weight for _, weight, _ in members if weight.requires_grad and not is_lazy(weight)]


def names_in(module: object) -> dict[int, str]:
    """Each parameter's name by its `id`, if this is a module."""
    named = module.named_parameters() if isinstance(module, torch.nn.Module) else ()
    return {id(weight): name for name, weight in named}


def names_of(optimizer: Optimizer) -> list[tuple[str, bool]]:
    """Each parameter's name and True: from the groups, or from a module that gradvalve has seen. Else its position."""
    learned = getattr(companion(optimizer, "claims"), "names", {})
    found: list[tuple[str, bool]] = []
    for position, group in enumerate(optimizer.param_groups):
        for i in range(len(group["params"])):
            name = group["param_names"][i] if "param_names" in group else learned.get(len(found))
            found.append((name or f"param_groups[{position}]['params'][{i}]", bool(name)))
    return found


def name_of(optimizer: Optimizer, number: int) -> str:
    """For messages."""
    name, is_known = names_of(optimizer)[number]
    weight, group = [(w, group) for group in optimizer.param_groups for w in group["params"]][number]
    name = repr(name) if is_known else name
    return name if "param_names" in group or is_lazy(weight) else f"{name} of shape {list(weight.shape)}"


def describe(optimizer: Optimizer, weight: Tensor) -> str:
    return name_of(optimizer, next(member.number for member in members(optimizer) if member.weight is weight))


class OverlapCheck:
    """Runs `refuse_overlaps` only when given more parameters than ever before: at every step it would be slow."""

    def __init__(self) -> None:
        self._most = 0

    def __call__(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        if len(weights) > self._most:
            refuse_overlaps(optimizer, weights)
            self._most = len(weights)


def refuse_overlaps(optimizer: Optimizer, weights: list[Tensor]) -> None:
    """Refuses parameters that share memory, since a pass over all the weights would update that twice."""
    ranges = sorted(
        (str(part.device), part.data_ptr(), _owned_bytes(part), i)
        for i, part in enumerate(map(shards.local, weights))
        if part.layout is torch.strided and part.numel() and part.data_ptr() and not part.is_meta
    )
    for (device, start, size, i), (next_device, next_start, _, j) in itertools.pairwise(ranges):
        if device == next_device and next_start < start + size:
            raise ValueError(
                f"{describe(optimizer, weights[i])} and {describe(optimizer, weights[j])} share their memory, so "
                "its update has no one meaning. Tie them as one Parameter, as in decoder.weight = encoder.weight, "
                "and transpose it in forward."
            )


def _owned_bytes(tensor: Tensor) -> int:
    """How many bytes from its address on are surely its own. The gaps of a slice may be another parameter's."""
    return tensor.nbytes if span(tensor) == tensor.numel() else tensor.itemsize


def writable_values(weights: list[Tensor]) -> list[Tensor]:
    """Views through which a kernel changes the weights."""
    if storage.all_ordinary(weights):
        return weights
    if not all(map(storage.is_writable, weights)):
        raise ValueError(
            "gradvalve cannot write to a parameter that is sparse, lazily conjugated or a pending sum. "
            "Make it an ordinary tensor, with to_dense() or resolve_conj()."
        )
    return [storage.values(weight) for weight in weights]


def transform_gradients(weights: list[Any], work: Callable[[Flow], Any], others: Sequence[Any] = ()) -> None:
    """Replaces each weight's `.grad`, after all of `work` has succeeded. Those of `others` are left as they are."""
    gradients = [weight.grad for weight in weights]
    # A gradient made with create_graph=True keeps its graph, and the rule becomes part of it.
    with torch.set_grad_enabled(any(gradient.requires_grad for gradient in gradients)):
        work(flow := Flow(gradients))
        untouched = [weight.grad for weight in others if weight.grad is not None]
        flow.write_back(lambda i, result: setattr(weights[i], "grad", result), untouched)


def is_per_tensor(rule: Rule) -> bool:
    """Whether it is known to treat each tensor by itself."""
    if isinstance(rule, (ClipNorm, Normalize, Record)):
        return bool(rule.per_tensor)
    return isinstance(rule, (AGC, ClipRMS, Each, *_BY_ELEMENT))


def refuse_partitions(rules: Iterable[Rule], weights: list[Tensor]) -> str | None:
    """Refuses a built-in rule that would take one rank's share of the model for the whole, and warns of a user's.

    A DTensor says how it is sharded, but the older FSDP and the ZeRO optimizers use plain tensors. They may take an
    optimizer over after its rules were attached, so this runs at every step. It returns why a norm over all of the
    optimizer's tensors is not the model's, if it is not.
    """
    shards.refuse_flat_shards(weights)
    if (found := parallel.partitioning_caller()) is None:
        return None
    name, splits_tensors = found
    if splits_tensors:
        reason = f"{name} gives this optimizer only flat slices of the parameters"
        advice = f"Use {name}'s own clipping, or FSDP2 (fully_shard)."
    else:
        reason = f"{name} gives this optimizer only one rank's parameters"
        advice = f"Call gv.attach on the {name}, not on the optimizer inside it."
    for rule in rules:
        if isinstance(rule, _BY_ELEMENT) or (is_per_tensor(rule) and not splits_tensors):
            continue
        if isinstance(rule, BuiltIn):
            raise ValueError(f"{reason}, so {rule!r} would judge a part as if it were the whole. {advice}")
        warnings.warn(
            f"{reason}, and a rule of your own sees no more: a norm that it takes is not the model's. {advice}",
            RuntimeWarning,
            stacklevel=2,
        )
    return f"{reason}, so context.norm cannot span the model. {advice}"
