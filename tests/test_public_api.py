"""Pins the public names and signatures. public_api.txt may gain lines and keyword options, and lose nothing."""

import importlib
import inspect
from pathlib import Path

import pytest

PINNED = Path(__file__).with_name("public_api.txt")
CORE = ["gradvalve", "gradvalve.nn", "gradvalve.optim"]
INTEGRATIONS = [f"gradvalve.integrations.{name}" for name in ("accelerate", "lightning", "transformers")]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def lines_of(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.ismodule(value):
            continue
        yield f"{module_name}:{name}{signature(value.__init__ if inspect.isclass(value) else value)}"
        ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("gradvalve")]
        if members := sorted(
            {member for base in ours for member in vars(base) if not member.startswith("_")}
        ):
            yield f"{module_name}:{name} has {', '.join(members)}"
        if "forward" in members:
            yield f"{module_name}:{name}.forward{signature(value.forward)}"


@pytest.mark.parametrize(
    "module", [*CORE, *(pytest.param(name, marks=pytest.mark.heavy) for name in INTEGRATIONS)]
)
def test_names_and_signatures_are_as_released(module):
    pinned = [line for line in PINNED.read_text().splitlines() if line.startswith(f"{module}:")]
    assert list(lines_of(module)) == pinned
