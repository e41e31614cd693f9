"""Checks gradvalve on a GPU, most important first, and ends within eight minutes.

It runs from a checkout without installing it, builds the C++ kernels there if need be, and uses no network. The exit
status is 0 if every stage passed, 1 if one did not, and 2 if there is no GPU.
"""

import argparse
import importlib.util
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.check_gpu.stages import PASSED, Stage, run_all, run_for

ROOT = Path(__file__).parents[2]
SECONDS = 470  # Eight minutes, less what killing a process that holds a GPU may take.
_BYTES_PER_WORKER = 2 * 2**30
_PROBE = """
import sys, torch, gradvalve.kernels
if sys.argv[1] != "cuda":
    from tests import standin
    standin.install(sys.argv[1])
    name = "the stand-in " + sys.argv[1]
elif torch.cuda.is_available():
    torch.ones(1, device="cuda").sum().item()
    name = f"{torch.cuda.get_device_name()} with {torch.cuda.mem_get_info()[0]:,} bytes free"
else:
    sys.exit(f"torch {torch.__version__} finds no CUDA GPU. To rehearse without one, add --device sim.")
print(f"gradvalve {gradvalve.__version__}, torch {torch.__version__}, on {name}")
print("CPU kernels:", gradvalve.kernels.describe())
"""
_CARRYING = """\
To bring {0} without a network, run this on a machine with the same Python and processor:
    python -m pip install --target packages {0}
Then copy that folder here, and put it in PYTHONPATH."""


def plan(device, workers, missing):
    """The stages. `missing` holds the names of the modules that cannot be imported."""
    graphs = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/*/test_graphs.py"))
    compiled = "tests/masks/compiled"
    pytest = [sys.executable, "-m", "pytest", "--device", device, "-v", "-rfEs", "--tb=short"]
    pytest += ["--durations=10", "--continue-on-collection-errors"]
    pytest += ["-p", "tests.check_gpu.failures", "-p", "no:cacheprovider"]
    if workers > 1 and "xdist" not in missing:
        pytest += ["-p", "xdist.plugin", "-n", str(workers)]

    def lacking(*modules):
        return ", ".join(f"{module} is missing" for module in modules if module in missing)

    no_tests, no_triton = lacking("pytest", "hypothesis"), lacking("pytest", "hypothesis", "triton")
    no_inductor = no_triton if device == "cuda" else no_tests
    no_timing = lacking("triton") if device == "cuda" else "the stand-in cannot be timed"
    # Inductor's tests are heavy. Those of every layer and of random programs would not fit into the time.
    masks = [compiled, "-m", "", "-k", "not (heavy and (test_layers.py or test_random_programs.py))"]
    return [
        Stage("tests", 34, [*pytest, *(f"--ignore={path}" for path in (*graphs, compiled))], no_tests),
        Stage("triton", 14, [*pytest, "tests/triton", "-m", "triton"], no_triton),
        Stage("graphs", 6, [*pytest, *graphs, "-m", ""], no_tests),
        Stage("compiled-masks", 19, [*pytest, *masks], no_inductor),
        Stage("compiled-scan", 16, [*pytest, "tests/scan", "-m", "heavy"], no_inductor),
        Stage("benchmarks", 11, [sys.executable, "-m", "benchmarks", "gpu", "--print-only"], no_timing),
    ]


def environment(folder):
    """Makes the checkout importable. The metadata written into `folder` lets torch.compile find our backends."""
    section = re.search(
        r"entry-points\.(\w+)\]\n(.*?)\n\n", (ROOT / "pyproject.toml").read_text("utf-8"), re.S
    )
    (metadata := folder / "gradvalve-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: gradvalve\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[{section[1]}]\n" + section[2].replace('"', ""))
    given = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", folder, *given])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # The workers already fill the cores.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),  # What another commit compiled must not be used.
    }


def _workers(found):
    """One for each core, as far as the GPU's memory goes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    free = re.search(r"([\d,]+) bytes free", found)
    return min(cores, 16, int(free[1].replace(",", "")) // _BYTES_PER_WORKER if free else cores)


def _build(seconds, log, place):
    """Some tests ask for the C++ kernels by name. They are optional, so setup.py may succeed without them."""
    script = '"$0" setup.py build_ext --inplace && GRADVALVE_KERNELS=cpu "$0" -m gradvalve info'
    if run_for(["sh", "-c", script, sys.executable], seconds, log, **place) == 0:
        return "Built the C++ kernels."
    return f"The C++ kernels need g++ and setuptools 77. They were not built, so some tests will fail: see {log}."


def _options(arguments):
    names = [stage.name for stage in plan("cuda", 1, ())]
    parser = argparse.ArgumentParser(prog="python -m tests.check_gpu", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", choices=["cuda", "sim", "sim-mps"], help="sim rehearses on the stand-in")
    add(
        "--logs",
        type=Path,
        default=ROOT / "runs" / "check_gpu",
        help="the folder for the logs and summary.txt",
    )
    add("--seconds", type=float, default=SECONDS, help="the time for all stages; default: %(default)s")
    add("--workers", type=int, help="the processes of each stage; default: one for each core")
    add("--only", nargs="+", choices=names, default=names, help="run just these stages")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = _options(arguments)
    deadline, lines = time.monotonic() + options.seconds, []
    options.logs.mkdir(parents=True, exist_ok=True)

    def say(line):
        print(line, flush=True)
        lines.append(f"{line}\n")
        (options.logs / "summary.txt").write_text("".join(lines), "utf-8")

    with tempfile.TemporaryDirectory() as folder:
        place, log = {"cwd": ROOT, "env": environment(Path(folder))}, Path(folder, "probe.log")
        code = run_for([sys.executable, "-c", _PROBE, options.device], options.seconds / 3, log, **place)
        say(found := log.read_text("utf-8", "replace").strip())
        if code != 0:
            say("Nothing was checked" + (": the device did not answer in time." if code is None else "."))
            return 2
        if "CPU kernels: reference" in found:
            say(_build(options.seconds / 5, options.logs / "build.log", place))
        packages = {
            "pytest": "pytest",
            "hypothesis": "hypothesis",
            "xdist": "pytest-xdist",
            "triton": "triton",
        }
        if missing := [module for module in packages if importlib.util.find_spec(module) is None]:
            say(_CARRYING.format(" ".join(packages[module] for module in missing)))
        stages = plan(options.device, options.workers or _workers(found), missing)
        statuses = []
        for result in run_all([s for s in stages if s.name in options.only], deadline, options.logs, **place):
            say(result)
            statuses.append(result.status)
    say(f"{statuses.count(PASSED)} of {len(statuses)} stages passed. The logs are in {options.logs}.")
    return int(set(statuses) != {PASSED})


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running stage is ended too.
    sys.exit(main())
