"""The command that checks a GPU keeps its clock, and never calls an unfinished check passed."""

import importlib.metadata
import os
import time

import pytest

from tests.check_gpu import __main__ as command
from tests.check_gpu.stages import Stage, run_all

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(os.name != "posix", reason="it uses process groups")]


def shell(script, name="stage", obstacle=""):
    return Stage(name, 1, ["sh", "-c", script], obstacle)


def results_of(stages, seconds, logs):
    return list(run_all(stages, time.monotonic() + seconds, logs))


@pytest.mark.parametrize(
    ("script", "status", "detail"),
    [
        ("echo '[gw1] [ 50%] PASSED t.py::a'; echo 't.py::b[x y] PASSED  [100%]'", "passed", "2 passed"),
        ("echo 't.py::a FAILED'; echo 'FAILED t.py::a - E'; exit 1", "failed", "1 failed, exit status 1"),
        ("kill -9 $$", "failed", "exit status -9"),
        ("echo 't.py::a SKIPPED (why)'", "not run", "1 skipped, no test ran"),
        ("exit 5", "not run", "no test ran"),
    ],
)
def test_how_a_stage_ended(script, status, detail, tmp_path):
    (result,) = results_of([shell(script)], 60, tmp_path)
    assert (result.status, result.detail) == (status, detail)


def test_a_slow_stage_and_its_children_are_stopped_and_the_next_has_its_turn(tmp_path):
    slow = f"(sleep 0.7; touch {tmp_path}/late) & echo 't.py::a PASSED'; sleep 60"
    stages = [shell(slow, "a"), shell("echo 't.py::a FAILED'; exec sleep 60", "b"), shell("echo hi", "c")]
    start, results = time.monotonic(), results_of(stages, 1.5, tmp_path)
    assert [(result.status, result.detail) for result in results] == [
        ("cut short", "1 passed"),
        ("failed", "1 failed, cut short"),
        ("passed", ""),
    ]
    assert time.monotonic() - start < 5 and not (tmp_path / "late").exists()
    assert (tmp_path / "c.log").read_text() == "hi\n"


def test_a_stage_that_is_not_run_says_why_and_leaves_no_old_log(tmp_path):
    (tmp_path / "a.log").write_text("t.py::a PASSED")
    results = results_of([shell("true", "a", "no Triton"), shell("true", "b")], 0, tmp_path)
    assert [(r.status, r.detail) for r in results] == [
        ("not run", "no Triton"),
        ("not run", "no time was left"),
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("missing", "left"),
    [
        ([], ["tests", "triton", "graphs", "compiled-masks", "compiled-scan", "benchmarks"]),
        (["xdist", "triton"], ["tests", "graphs"]),
        (["hypothesis"], ["benchmarks"]),
    ],
)
def test_a_missing_package_stops_only_what_needs_it(missing, left):
    stages = command.plan("cuda", 4, missing)
    assert [stage.name for stage in stages if not stage.obstacle] == left
    assert ("-n" in stages[0].command) == ("xdist" not in missing)
    paths = [word for stage in stages for word in stage.command if word.startswith("tests/")]
    assert len(paths) > 2 and all((command.ROOT / path).exists() for path in paths)


def test_the_backends_need_no_installation(tmp_path):
    assert str(tmp_path) in command.environment(tmp_path)["PYTHONPATH"].split(os.pathsep)
    (found,) = importlib.metadata.distributions(path=[str(tmp_path)])
    backends = found.entry_points.select(group="torch_dynamo_backends")
    assert backends.names == {"gradvalve", "gradvalve_eager"} and all(callable(b.load()) for b in backends)


@pytest.mark.parametrize(("script", "code"), [("true", 0), ("false", 1)])
def test_the_exit_status_and_the_summary(script, code, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "_PROBE", "print('a device')")
    monkeypatch.setattr(command, "plan", lambda *_: [shell("true", "a"), shell(script, "b")])
    assert command.main(["--logs", str(tmp_path)]) == code
    assert f"{2 - code} of 2 stages passed" in (summary := (tmp_path / "summary.txt").read_text())
    assert summary == capsys.readouterr().out


@pytest.mark.heavy
@pytest.mark.parametrize("workers", [1, 2])
def test_a_failure_is_in_the_log_of_a_pytest_that_never_ends(workers, tmp_path):
    source = (
        "import os, time\ndef test_a(): assert 6 * 7 == 41\ndef test_b(): time.sleep(2), os.killpg(0, 9)\n"
    )
    (tests := tmp_path / "test_it.py").write_text(source)
    words = command.plan("cuda", workers, [])[0].command
    words = [word for word in words if word not in ("--device", "cuda")]
    stage = Stage("a", 1, [*words, "--dist=loadfile" if workers > 1 else "-v", tests])
    options = {"cwd": command.ROOT, "env": command.environment(tmp_path)}
    (result,) = run_all([stage], time.monotonic() + 100, tmp_path, **options)
    assert result.status == "failed" and "6 * 7" in (tmp_path / "a.log").read_text()


@pytest.mark.heavy
def test_without_a_gpu_it_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert command.main(["--logs", str(tmp_path)]) == 2
    assert "finds no CUDA GPU" in capsys.readouterr().out
