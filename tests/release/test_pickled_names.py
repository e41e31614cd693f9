"""A pickle names a class or a function by its module, so each of 0.1.0's must still be found there."""

import pickle
import subprocess
import sys

import pytest

import gradvalve as gv

# The public ones that were defined elsewhere. The fixtures cover the private classes.
MOVED = {
    "examination.doctor": gv.doctor,
    "masks.gates.where": gv.where,
    "masks.gates.respect_masks": gv.respect_masks,
    "rules.base.Rule": gv.Rule,
    "rules.context.Context": gv.rules.Context,
    "rules.stats.Stats": gv.rules.Stats,
    "scaling.loss_scale": gv.loss_scale,
    "scaling.set_loss_scale": gv.set_loss_scale,
}


def pickle_of(path):
    return "cgradvalve.{}\n{}\n.".format(*path.rsplit(".", 1)).encode()


@pytest.mark.parametrize("path", MOVED)
def test_an_old_name_loads(path):
    assert pickle.loads(pickle_of(path)) is MOVED[path]


@pytest.mark.heavy
def test_it_loads_in_a_process_that_has_not_imported_gradvalve():
    paths = ["rules.stats.Tally", "diagnosis.findings.Finding", "diagnosis.report.Report"]
    script = f"import pickle; print(*(pickle.loads(data).__name__ for data in {list(map(pickle_of, paths))}))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Tally Finding Report\n"
