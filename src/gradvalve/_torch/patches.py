"""Everything that gradvalve replaces in other people's code, and every place where it reads the call stack.

Each line names the function that does it. tests/test_structure.py fails for one that is not listed.

Patches that follow from importing gradvalve:
    _accept_our_backends  Accelerate's closed list of compile backends, so that a trainer's option can name ours
    when_loaded           `sys.meta_path`, to patch Accelerate or Dynamo without importing them
    find_spec             the loader of the module that is waited for, likewise

Patches that follow from a call of the user's:
    allow_rnn_subclass   Dynamo's `wrap_module`, from the first gv.nn layer on, so that it accepts those layers
    _turn_hook_guards_on Dynamo's `skip_nnmodule_hook_guards` option, from the first `hook_module` on
    fill_kl_cache        the cache of `kl_divergence`, with the registered pairs, when a scan's step is traced
    run_first            the order of a tensor-parallel module's forward hooks
    install              one optimizer's hook tables, and its `__reduce_ex__` so that copies keep the hooks
    wrap_step            one optimizer's `step`, to undo a step that raises
    start                the SIGINT handler, for the length of an optimizer step
    edit_tangents        the `backward` of each graph that our backends compile, to give it the arriving masks
    tell_of_skips        `GradScaler.step`, while there is a monitor, since a step that it skips runs no hook
    on_train_begin       one Hugging Face trainer's `training_step`, to declare its loss scale and record it
    on_train_batch_start one Lightning strategy's `training_step`, to record it for a monitor
    _logging_nothing     one Lightning module's `log`, for the length of a replay
    _before              one accelerator's `backward` and clipping methods, likewise

Patches that last while the doctor watches:
    around_engine           `torch.autograd._engine_run_backward`, to measure backward passes
    around_functions        `Function.apply`, which a TorchFunctionMode does not see
    around_new_leaves       `nn.Parameter(x)` and `Variable(x)`, likewise
    around_recomputation    a reentrant checkpoint's `run_function`, to watch its second forward pass
    around_checkpoints      the frame of a non-reentrant checkpoint, to compare what its two runs save
    hidden_from_fast_paths  `has_torch_function`, so that attention layers keep their fused kernels
    watch_zero_grad         `zero_grad` of optimizers and modules, to learn which line clears the gradients
    watch_new_optimizers    `Optimizer.add_param_group`, to learn where each optimizer is made
    watch_scalers           `GradScaler.scale`, `get_scale`, `unscale_` and `step`
    watch_function_rules    `apply` of our own rules that run a plain function, to learn whether it clips
    _rebind                 the `clip_grad_*` functions, in every module that has imported them
    __enter__               the engine, `add_param_group` and `GradScaler.step`, to count steps until `--from-step`
    run_script              `os._exit`, so that the command still reports
    _signal                 the SIGTERM handler, likewise
    _run_as_main            `__main__`, with `sys.argv` and `sys.path`, to run the script as Python would

Patches that last while a gradient is compared with finite differences:
    intercepting  `Function.apply` and `torch.autograd._engine_run_backward`, which a TorchFunctionMode does not see

Reads of the call stack:
    enclosing_function_contexts  which reentrant checkpoints will replay this forward pass
    step_depth                   whether a step hook runs inside `super().step()`
    partitioning_caller          whether a ZeRO optimizer is calling
    is_gathering                 the doctor: whether a new parameter is FSDP2's copy of a sharded one
    is_making_state              whether distributed checkpointing is running its step of zeros
    stepping_scaler              the GradScaler that has yet to unscale the gradients of a second optimizer
    with_entry_intact            the checkpoint that `set_optimizer_state_dict` was given
    _warn_if_lowered             whether `run_decompositions()` is tracing
    calling_line                 the line that makes a `Record`, by which the doctor's page names it
    whole_stack                  the doctor: the user's lines and names for parameters, and a running scan's options
    calling_backward             the doctor: the same, for the thread on which a device runs its backward pass
    sampling_distribution        the doctor: whether a distribution's `sample` has turned grad mode off
    checkpoint_call              `check_gradients`: the line that called a checkpoint
    variables_in                 the doctor: which variable holds a graph that a backward pass has failed in
    _rebind                      the doctor: the globals of scripts that are not in `sys.modules`
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_INHERITED = object()


class Patch:
    """Sets an attribute of a module, class or object until `undo()`, or until the end of a `with` block."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._before = vars(owner).get(name, _INHERITED)
        self.is_active = True
        setattr(owner, name, value)

    def undo(self, *_: object) -> None:
        """If someone has patched over it since, their patch stays, and may go on calling ours."""
        owner, name, self.is_active = self._owner, self._name, False
        if vars(owner).get(name) is self._value:
            delattr(owner, name) if self._before is _INHERITED else setattr(owner, name, self._before)

    def __enter__(self) -> "Patch":
        return self

    __exit__ = undo


def when_loaded(name: str, change: Callable[[Any], object]) -> None:
    """Calls `change` with the module of this name, now or once someone else has imported it."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, change))


class _AfterImport:
    """An import finder that calls `then` with one module, once that has been executed."""

    def __init__(self, name: str, then: Callable[[Any], object]) -> None:
        self.name: str | None = name
        self.then = then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        self.name = None
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_then(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # A loader may serve other modules too.
                self.then(module)

        Patch(spec.loader, "exec_module", execute_then)
        return spec


def call_stack() -> Iterator[FrameType]:
    """The frames above the function that iterates over this, innermost first."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back
