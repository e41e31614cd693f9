"""The private PyTorch names that each feature needs, and whether this PyTorch can serve it.

A feature calls `require()` before it does anything. The first call looks its names up. On a PyTorch newer than
`NEWEST_TESTED` it also runs the feature's check from self_checks.py, since a name may stay and change its meaning.
"""

import functools
import importlib
import re
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

NEWEST_TESTED = (2, 16, 0)

_checking = threading.local()


def torch_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:3]))


def find(path: str) -> Any:
    """`torch.<path>`, or None. The part before a colon is a module, which is imported."""
    module, _, attributes = path.rpartition(":")
    try:
        start = importlib.import_module(f"torch.{module}") if module else torch
        return functools.reduce(getattr, attributes.split("."), start)
    except (AttributeError, ImportError):
        return None


class Feature:
    """`names` are paths for `find`. Of those that are joined by "|", one is enough."""

    def __init__(self, title: str, names: str, *, needs: tuple["Feature", ...] = ()) -> None:
        self.title, self.names, self.needs = title, names.split(), needs
        self._check: Callable[[], None] | None = None
        self._is_examined = False
        self._problem: str | None = None
        ALL.append(self)

    def checked_by(self, check: Callable[[], None]) -> Callable[[], None]:
        """Registers a function that uses the feature on a tiny case, and raises if the result is wrong."""
        self._check = check
        return check

    @property
    def has_check(self) -> bool:
        return self._check is not None

    def require(self) -> None:
        # Dynamo cannot trace the look-up. The operator that it records asks again, from its kernel.
        if not torch.compiler.is_dynamo_compiling() and (problem := self.problem()):
            raise RuntimeError(
                f"gradvalve cannot run {self.title} on torch {torch.__version__}: {problem}. Upgrade "
                f"gradvalve, or install torch {'.'.join(map(str, NEWEST_TESTED))}, on which it is tested."
            )

    def problem(self) -> str | None:
        """Why the feature cannot be used, if it cannot."""
        if not self._is_examined and self not in being_checked():
            self._problem, self._is_examined = self._examine(), True
        return self._problem

    def _examine(self) -> str | None:
        for alternatives in (name.split("|") for name in self.names):
            if all(find(name) is None for name in alternatives):
                return f"it needs torch.{alternatives[-1].replace(':', '.')}, which is missing"
        if problem := next(filter(None, map(Feature.problem, self.needs)), None):
            return problem
        if self._check is None or torch_version() <= NEWEST_TESTED:
            return None
        # A new thread has none of the caller's grad mode, autocast, default device, transforms or tracers.
        with warnings.catch_warnings(), ThreadPoolExecutor(1) as pool:
            warnings.simplefilter("ignore")  # A deprecation is no failure, also where warnings are errors.
            error = pool.submit(_run_check, self._check, (*being_checked(), self)).exception()
        return None if error is None else f"a self-check of {self.title} failed ({error!r})"


def being_checked() -> tuple[Feature, ...]:
    """The features whose checks this thread is running for."""
    return getattr(_checking, "features", ())


def _run_check(check: Callable[[], None], under_way: tuple[Feature, ...]) -> None:
    _checking.features = under_way
    check()


ALL: list[Feature] = []

FUNCTIONS = Feature(
    "surrogates, rules and layers",
    """
    _C._are_functorch_transforms_active _C._len_torch_dispatch_stack autograd.forward_ad._current_level
    _C._functorch.is_functorch_wrapped_tensor _C._functorch.is_legacy_batchedtensor _C._functorch.get_unwrapped
    _C._DisableTorchDispatch _C._DisableFuncTorch
    """,
)
FORWARD_MODE = Feature("surrogates and hooks in forward mode", "autograd.forward_ad._set_fwd_grad_enabled")
TRANSFORMS = Feature(
    "surrogates and hooks under torch.func",
    """
    _C._functorch.maybe_get_level _C._functorch.get_interpreter_stack _C._functorch.TransformType
    _C._functorch.CVmapInterpreterPtr _C._functorch._add_batch_dim _C._functorch.maybe_get_bdim
    """,
    needs=(FUNCTIONS,),
)
TRACING = Feature(
    "in compiled or exported code", "_C.DispatchKey.FuncTorchDynamicLayerFrontMode", needs=(FUNCTIONS,)
)
DEVICE_ASSERTS = Feature("a check of a tensor on its device or in a graph", "_assert_async")
TREES = Feature("on tuples, lists and dicts of tensors", "utils._pytree.SUPPORTED_NODES")
NATIVE_KERNELS = Feature("the C++ kernels", "", needs=(FUNCTIONS,))
HOOK_SHORTCUT = Feature("the shortcut of a hook with one rule", "_C._current_graph_task_id")
MODULE_HOOKS = Feature("hook_module beside torch.compile", "_dynamo:config._config")
LOSS_SCALE = Feature("loss_scale and set_loss_scale", "_C._current_autograd_node _C._is_fwd_grad_enabled")
FUSED_CELLS = Feature("CUDA's fused cells", "ops.aten._thnn_fused_lstm_cell ops.aten._thnn_fused_gru_cell")
RECURRENT = Feature(
    "the layers of gv.nn",
    """
    ops.aten._unsafe_view _C._AutoDispatchBelowAutograd _C._ForceDispatchKeyGuard
    _C._dispatch_tls_local_exclude_set _C._dispatch_tls_local_include_set _C.DispatchKey.AutogradFunctionality
    _C.DispatchKey.AutogradOther _C.DispatchKey.ADInplaceOrView
    """,
    needs=(FUNCTIONS,),
)
_ARITHMETIC = "add add_ addcmul_ div maximum_ mul mul_ sqrt_ sub_"


def _foreach(names: str) -> str:
    return " ".join(f"foreach.{name}|_foreach_{name}" for name in names.split())


GRADIENTS_IN_PLACE = Feature("clip_grad_norm_ and clip_grad_value_", _foreach("copy_"), needs=(FUNCTIONS,))
OPTIMIZERS = Feature(
    "attach and Chain",
    f"optim.Optimizer.profile_hook_step autograd._get_sequence_nr {_foreach(_ARITHMETIC)}",
    needs=(GRADIENTS_IN_PLACE,),
)
BATCHING = Feature(
    "the foreach kernel",
    "_C._current_graph_task_id _C._has_storage Tensor._is_zerotensor "
    + _foreach(f"{_ARITHMETIC} clamp_min_ clamp_max_ copy_ norm"),
)
SHARDED_NORMS = Feature(
    "norms across shards",
    """
    distributed._functional_collectives:all_gather_single|distributed._functional_collectives:all_gather_tensor
    distributed._functional_collectives:AsyncCollectiveTensor
    """,
)
GATHERED_REPORTS = Feature(
    "the monitor on several ranks", "distributed.distributed_c10d:_resolve_process_group"
)
OLDER_FSDP = Feature("rules beside torch.distributed.fsdp", "distributed.fsdp._common_utils:FSDP_FLATTENED")
GRAPHS = Feature(
    "branch",
    "autograd._get_sequence_nr _C._FunctionBase._sequence_nr _C._FunctionBase._input_metadata",
    needs=(FUNCTIONS,),
)
_BACKWARD_PASSES = Feature(
    "where, respect_masks and the doctor",
    "_C._current_autograd_node _C._has_storage Tensor._is_zerotensor Tensor._version _remove_batch_dim",
    needs=(FUNCTIONS,),
)
MASKS = Feature(
    "where and respect_masks",
    """
    _C._current_graph_task_id autograd._get_sequence_nr _C._FunctionBase._sequence_nr
    autograd.graph.queue_callback|autograd.Variable._execution_engine.queue_callback
    utils._python_dispatch.TorchDispatchMode utils._python_dispatch._get_current_dispatch_mode
    _C._push_on_torch_dispatch_stack _C._pop_torch_dispatch_stack _C._SetExcludeDispatchKeyGuard
    _C.DispatchKey.Conjugate _C.DispatchKey.Negative _C._autograd._top_saved_tensors_default_hooks
    _subclasses.fake_tensor.FakeTensor utils.hooks.RemovableHandle.next_id
    """,
    needs=(_BACKWARD_PASSES,),
)
COMPILED_MASKS = Feature(
    "its backends of torch.compile",
    """
    _TorchCompileInductorWrapper _dynamo:lookup_backend _dynamo.symbolic_convert:InstructionTranslator.current_tx
    _guards.detect_fake_mode _C._autograd._get_creation_meta _C._FunctionBase._set_sequence_nr Tensor._is_view
    _subclasses.functional_tensor.FunctionalTensor
    """,
    needs=(MASKS, TRACING),
)
DOCTOR = Feature(
    "the doctor",
    """
    autograd._engine_run_backward autograd.function._SingleLevelFunction _C._FunctionBase _C._set_grad_enabled
    _C.DisableTorchFunction _C._len_torch_function_stack _C._get_function_stack_at overrides._push_mode
    Tensor._backward_hooks Tensor._post_accumulate_grad_hooks
    _C._autograd._unsafe_set_version_counter _standard_gamma distributions.dirichlet._Dirichlet
    nn.modules._functions.BackwardHookFunction
    overrides._pop_mode overrides._pop_mode_temporarily overrides._get_current_function_mode
    Tensor._base optim.Optimizer.profile_hook_step utils.checkpoint:CheckpointFunction
    _C._is_fwd_grad_enabled autograd._get_sequence_nr utils._python_dispatch:TorchDispatchMode
    _C._push_on_torch_function_stack _C._pop_torch_function_stack
    """,
    needs=(_BACKWARD_PASSES,),
)
MONITOR = Feature("the monitor", "", needs=(OPTIMIZERS, DOCTOR))
COMPILED_SCAN = Feature(
    "scan with compile=True or inside torch.compile",
    """
    _higher_order_ops.wrap:dynamo_bypassing_wrapper _inductor.compile_fx:compile_fx_inner _functorch.config:patch
    _subclasses.fake_tensor.FakeTensorMode _guards.tracing _ops.OpOverload _C._DisableAutocast ops.aten._to_copy
    """,
    needs=(TRACING, RECURRENT),
)
