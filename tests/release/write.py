"""Writes one release's fixtures. Run it once for a release, with that release's gradvalve installed.

python -m tests.release.write tests/release/fixtures/0.1.0-torch2.13
"""

import sys
from pathlib import Path

import torch

from tests.release import subjects


def write(folder):
    folder.mkdir(parents=True)  # Fixtures that exist are never written again.
    torch.manual_seed(0)
    later = {}
    for name, build in subjects.SUBJECTS.items():
        model, optimizer, handles = build()
        subjects.train(model, optimizer, subjects.BEFORE_SAVING)
        torch.save((model, optimizer, handles), folder / f"{name}.pickle.pt")
        torch.save((model.state_dict(), optimizer.state_dict()), folder / f"{name}.state.pt")
        later[name] = subjects.train(model, optimizer, subjects.AFTER_LOADING)
    program = torch.export.export(subjects.Recurrent(exportable=True), (subjects.batch(1),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the machine that wrote it.
    torch.export.save(program, folder / "exported.pt2")
    later["exported"] = subjects.train_exported(program)
    torch.save(later, folder / "later_weights.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
