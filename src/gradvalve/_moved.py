"""Where the classes and functions that the pickles of earlier releases name are now."""

import sys
from types import ModuleType

_MOVED = {
    "examination": {"doctor": "_doctor.doctor"},
    "masks.gates": {"where": "masks.respect.where", "respect_masks": "masks.respect.respect_masks"},
    "nn.valves": {"Valves": "nn.options.RuleOptions"},
    "optim.attachment": {"_Selection": "optim.selection.Selection"},
    "optim.histories": {"Claims": "optim.histories.RuleRegistry"},
    "rules.base": {"Rule": "engine.rule.Rule"},
    "rules.context": {"Context": "engine.context.Context"},
    "rules.stats": {"Stats": "engine.stats.Stats", "Tally": "engine.stats.Tally"},
    "scaling": {"loss_scale": "engine.scaling.loss_scale", "set_loss_scale": "engine.scaling.set_loss_scale"},
}


def add_old_names() -> None:
    for old, names in _MOVED.items():
        module = sys.modules.setdefault(f"gradvalve.{old}", ModuleType(f"gradvalve.{old}"))
        for name, path in names.items():
            home, _, new = path.rpartition(".")
            setattr(module, name, getattr(sys.modules[f"gradvalve.{home}"], new))
