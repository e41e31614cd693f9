"""Scripts that use trainers, workers and several ranks."""

import json
import subprocess
import sys

import pytest

import gradvalve as gv
from tests.doctor.running import PRELUDE, blamed, examine, fixed, run, scripts, written

pytestmark = [pytest.mark.heavy, pytest.mark.cpu_only]

TRAINERS = scripts("trainers.txt")


@pytest.mark.parametrize("name", TRAINERS)
def test_under_a_trainer(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = TRAINERS[name]
    report = examine(tmp_path, source)
    assert [(finding.kind, finding.line) for finding in report.findings] == blamed(source), report
    assert report.findings[0].parameters[0] == "net.0.weight"
    assert report.steps == 4
    assert examine(tmp_path, fixed(source)).clean


def test_a_trainer_computes_the_same_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = written(tmp_path, fixed(TRAINERS["Lightning"]))
    with gv.doctor():
        watched = run(path)[0]["model"].net[0].weight
    assert watched.equal(run(path)[0]["model"].net[0].weight)


WORKERS = """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return X[index] + torch.rand(4)
if __name__ == "__main__":
    m = mlp()
    opt = Adam(m.parameters())
    for method in ("fork", "spawn"):
        for x in torch.utils.data.DataLoader(Rows(), 4, num_workers=1, multiprocessing_context=method):
            train(opt, lambda: m(x).round().sum(), 1)  #! dead-gradient
"""


def test_dataloader_workers(tmp_path):
    path = written(tmp_path, PRELUDE + WORKERS)
    done = subprocess.run([sys.executable, "-m", "gradvalve", "doctor", path], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert f"script.py:{blamed(PRELUDE + WORKERS)[0][1]}  dead-gradient" in done.stdout
    assert done.stdout.count("1 finding in 4 steps") == 1


RANKS = """
torch.distributed.init_process_group("gloo")
m = nn.parallel.DistributedDataParallel(mlp())
if torch.distributed.get_rank() == 1:
    Y[0] = math.nan
opt = Adam(m.parameters())
for _ in range(3):
    opt.zero_grad()
    (m(X) - Y).square().nanmean().backward()  #! masked-nan
    opt.step()  #! bad-update
torch.distributed.barrier()
"""


def test_torchrun_gives_a_report_per_rank(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    doctor = ["-m", "gradvalve", "doctor", "--json", tmp_path / "r.json", written(tmp_path, PRELUDE + RANKS)]
    done = subprocess.run([*launch, *doctor], capture_output=True, text=True, timeout=300)
    for rank, expected in zip((1, 0), blamed(PRELUDE + RANKS), strict=True):
        (finding,) = json.loads((tmp_path / f"r.rank{rank}.json").read_text())["findings"]
        assert (finding["kind"], finding["line"], finding["parameters"][0]) == (*expected, "0.weight")
        assert f"rank {rank}): 1 finding" in done.stdout
