"""`gradvalve doctor`, in this process where that is possible."""

import json
import os
import signal
import subprocess
import sys
import zipfile

import pytest

from gradvalve.cli import main
from gradvalve.diagnosis.checks.exploding_gradient import ExplodingGradient
from gradvalve.diagnosis.script import show_traceback
from tests.doctor.running import HERE, written

pytestmark = pytest.mark.cpu_only

START = "import torch\nw = torch.ones(2, requires_grad=True)\nopt = torch.optim.SGD([w], 0.1)\n"
HEALTHY = START + "w.sum().backward()\nopt.step()\n"
DEAD = START + "w.round().sum().backward()\nopt.step()\n"
FOREVER = (
    START + "while True:\n    w.round().sum().backward()\n    opt.step()\n    print('stepped', flush=True)\n"
)
COMMAND = [sys.executable, "-m", "gradvalve", "doctor"]


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [*sys.argv])
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    for name in ("FORCE_COLOR", "NO_COLOR", "RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)

    def run(source, *options, arguments=()):
        if source is not None:
            written(tmp_path, source)
            options = (*options, "script.py")
        return main(["doctor", *options, *arguments]), *capsys.readouterr()

    return run


def findings_in(path):
    return [(finding["kind"], finding["line"]) for finding in json.loads(path.read_text())["findings"]]


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        (HEALTHY, 0, "No findings in 1 step"),
        (HEALTHY + "raise SystemExit", 0, "No findings"),
        (DEAD, 1, "script.py:4  dead-gradient  (step 0)\n    w.round().sum().backward()\n"),
        (DEAD + "raise SystemExit(0)", 1, "dead-gradient"),
        (DEAD + "raise SystemExit(3)", 2, "exited with status 3"),
        (DEAD + "raise KeyboardInterrupt", 2, "was interrupted"),
        (START, 2, "No backward pass ran"),
        ("def (", 2, "raised SyntaxError"),
    ],
)
def test_exit_status(doctor, source, status, words):
    returned, out, _ = doctor(source)
    assert returned == status
    assert words in out
    assert "\x1b" not in out


@pytest.mark.parametrize(("source", "status"), [(HEALTHY, 2), (DEAD, 1)])
def test_a_run_in_which_a_check_failed_is_not_clean(doctor, monkeypatch, source, status):
    monkeypatch.setattr(ExplodingGradient, "conclude", lambda *_: 1 / 0)
    returned, out, _ = doctor(source)
    assert returned == status
    assert "ZeroDivisionError" in out.partition("Not checked:")[2]
    assert ("but checking was incomplete" in out) == (status == 2)


def test_a_script_that_raises_shows_its_own_traceback_and_what_was_found(doctor, tmp_path):
    status, out, err = doctor(DEAD + "torch.ones(2) @ torch.ones(3)\n", "--json", "r.json")
    assert status == 2
    assert "dead-gradient" in out
    assert findings_in(tmp_path / "r.json") == [("dead-gradient", 4)]
    assert [line for line in err.splitlines() if line.startswith("  File")] == [
        f'  File "{tmp_path / "script.py"}", line 6, in <module>'
    ]


def test_json_matches_the_stored_version(doctor, tmp_path):
    doctor((HERE / "reported" / "water_quality.txt").read_text(), "--json", "r.json")
    content = json.loads((tmp_path / "r.json").read_text())
    assert content["findings"][0]["file"] == str(tmp_path / "script.py")
    content["findings"][0]["file"] = "script.py"
    assert content == json.loads((HERE / "report_v1.json").read_text())


@pytest.mark.parametrize("stepping", ["opt.step()", "w.data -= w.grad"])
def test_steps_stops_an_endless_run(doctor, stepping):
    source = FOREVER.replace("opt.step()", stepping)
    source = source if "opt" in stepping else source.replace("opt = ", "# ")
    status, out, _ = doctor(source, "--steps", "3")
    assert (status, out.count("stepped")) == (1, 3)


def test_steps_counts_optimizer_steps_and_is_not_caught_by_the_script(doctor):
    loop = "for i in range(99):\n    try:\n        w.sum().backward()\n    except Exception:\n        pass\n"
    status, out, _ = doctor(START + loop + "    if i % 4 == 3:\n        opt.step()\n", "--steps=2")
    assert status == 0
    assert "2 steps (8 backward passes)" in out


def test_the_script_sees_its_own_world(doctor, tmp_path):
    folder = tmp_path / "my café"
    folder.mkdir()
    written(folder, "VALUE = 7", "neighbour_of_script.py")
    check = (
        "import os, pickle, sys, neighbour_of_script\nclass Own: pass\npickle.dumps(Own())\n"
        "print(sys.argv, __name__, __file__, os.getcwd(), neighbour_of_script.VALUE)\nos.chdir('my café')\n"
    )
    written(folder, HEALTHY + check, "é 1.py")
    arguments = ["--json", "x", "--", "-m", "--steps"]
    status, out, _ = doctor(None, "--json", "r.json", "my café/é 1.py", arguments=arguments)
    assert status == 0
    assert f"{['my café/é 1.py', *arguments]} __main__ {folder / 'é 1.py'} {tmp_path} 7" in out
    assert findings_in(tmp_path / "r.json") == []


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("# first", "# -*- coding: latin-1 -*-").encode("latin-1"),
    ],
)
def test_any_spelling_of_the_file(doctor, tmp_path, encode):
    (tmp_path / "train").write_bytes(encode("# first\n" + DEAD.replace("backward()", "backward()  # é")))
    status, out, _ = doctor(None, "train")
    assert status == 1
    assert "train:5  dead-gradient  (step 0)\n    w.round().sum().backward()  # é\n" in out


def test_modules_packages_folders_and_archives(doctor, tmp_path):
    (tmp_path / "trainer_package").mkdir()
    written(tmp_path / "trainer_package", "", "__init__.py")
    written(
        tmp_path / "trainer_package", DEAD + "print(__package__, __import__('sys').argv[1:])", "__main__.py"
    )
    status, out, _ = doctor(None, "-m", "trainer_package", "-x")
    assert status == 1
    assert "trainer_package ['-x']" in out
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", DEAD)
    for target in ("trainer_package", "app.zip"):
        assert "__main__.py:4  dead-gradient" in doctor(None, target)[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["missing.py"], "cannot open missing.py"),
        (["-m", "no.such"], "no module named no.such"),
        (["."], "has no __main__.py"),
        (["--json", "no/r.json", "script.py"], "cannot write the report"),
        (["--html", "script.py", "other"], "would overwrite"),
        (["--html", "r", "--json", "r", "script.py"], "the same file"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(doctor, tmp_path, options, words):
    path = written(tmp_path, "print('ran')")
    status, out, err = doctor(None, *options)
    assert (status, out) == (2, "")
    assert words in err
    assert path.read_text() == "print('ran')"


def test_bad_steps_are_refused(doctor, capsys):
    with pytest.raises(SystemExit, match="2"):
        doctor(HEALTHY, "--steps", "0")
    assert "--steps 100" in capsys.readouterr().err


def test_colour_is_ours_alone(doctor, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    out = doctor(DEAD.replace("backward()", "backward()  # \x1b[2J"))[1]
    assert "\x1b[1;31mdead-gradient" in out
    assert "\x1b[2J" not in out
    assert r"\x1b[2J" in out


def test_compiled_code_runs_eagerly_and_the_report_says_so(doctor):
    source = (
        START + "@torch.compile(fullgraph=True)\ndef f(x):\n    return x.round().sum()\nf(w).backward()\n"
    )
    out = doctor(source)[1]
    assert "script.py:6  dead-gradient" in out
    assert "torch.compile ran eagerly" in out


@pytest.mark.heavy
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_still_gives_the_report(tmp_path, number):
    command = [*COMMAND, "--json", tmp_path / "r.json", written(tmp_path, FOREVER)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as process:
        assert process.stdout.readline() == "stepped\n"
        process.send_signal(number)
        assert "was interrupted" in process.communicate(timeout=120)[0]
    assert process.returncode == 2
    assert findings_in(tmp_path / "r.json") == [("dead-gradient", 5)]


def test_an_interrupt_at_an_instruction_without_a_line_is_shown(capsys):
    def interrupted():
        raise KeyboardInterrupt

    code = interrupted.__code__
    no_lines = bytes([len(code.co_code), 0x80]) if sys.version_info < (3, 11) else b"\xf8" * len(code.co_code)
    interrupted.__code__ = code.replace(co_linetable=no_lines)
    with pytest.raises(KeyboardInterrupt) as raised:
        interrupted()
    show_traceback(raised.value)
    assert f"line {code.co_firstlineno}, in interrupted" in capsys.readouterr().err


@pytest.mark.heavy
def test_a_hard_exit_a_shadowed_module_and_a_narrow_pipe(tmp_path):
    written(tmp_path, "OWN = True", "html.py")
    source = DEAD.replace("backward()", "backward()  # é") + "import html, os\nassert html.OWN\nos._exit(0)\n"
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(
        [*COMMAND, written(tmp_path, source)], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 1, done.stderr
    assert r"# \xe9" in done.stdout


@pytest.mark.heavy
def test_children_end_as_they_would_and_a_bare_except_cannot_outlast_the_steps(tmp_path):
    source = HEALTHY + (
        "import multiprocessing, os, sys, time\n"
        "child = multiprocessing.get_context('fork').Process(target=time.sleep, args=(60,))\n"
        "child.start(), time.sleep(1), child.terminate(), child.join()\n"
        "if os.fork() == 0:\n    sys.exit(7)\n"
        "print('ends', child.exitcode, os.waitstatus_to_exitcode(os.wait()[1]))\n"
        "while True:\n    try:\n        opt.zero_grad(), w.sum().backward(), opt.step()\n    except:\n        pass\n"
    )
    command = [*COMMAND, "--steps", "3", written(tmp_path, source)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and "Traceback" not in result.stderr
    assert "ends -15 7" in result.stdout and "stopped after 3 steps" in result.stdout
    assert result.stdout.count("No findings") == 1


LATE_NAN = """\
import torch
w, v = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
{made}
for step in range(40):
    print(step, torch.overrides._get_current_function_mode() is not None)
    w.grad = v.grad = None
    loss = v.square().sum() * (float("inf") if scaled and step == 3 else 1)
    loss = loss + (w * (step != 30)).sqrt().sum()
    {stepped}
"""
WAYS_TO_STEP = {
    "one": ("scaled, opt = 0, torch.optim.SGD([w, v], 1e-3)", "loss.backward(), opt.step()"),
    "two": (
        "scaled, a, b = 0, torch.optim.SGD([w], 1e-3), torch.optim.Adam([v])",
        "loss.backward(), a.step(), b.step()",
    ),
    "closure": ("scaled, opt = 0, torch.optim.SGD([w, v], 1e-3)", "opt.step(loss.backward)"),
    "scaler": (
        "scaled, opt, s = 1, torch.optim.SGD([w, v], 1e-3), torch.amp.GradScaler('cpu')",
        "s.scale(loss).backward(), s.step(opt) if step != 30 else opt.step(), s.update(64.0)",
    ),
    "by hand": ("scaled = 0", "loss.backward(), w.data.sub_(1e-3 * w.grad), v.data.sub_(1e-3 * v.grad)"),
}


@pytest.mark.parametrize("way", WAYS_TO_STEP)
@pytest.mark.parametrize("first", [4, 30])
def test_from_step_watches_nothing_before_it_and_names_the_scripts_own_step(doctor, tmp_path, way, first):
    source = LATE_NAN.format(**dict(zip(("made", "stepped"), WAYS_TO_STEP[way], strict=True)))
    status, out, _ = doctor(source, "--from-step", str(first), "--json", "a.json", "--html", "a.html")
    assert status == 1 and f"The first {first} steps ran unwatched" in out
    assert out.splitlines()[:40] == [f"{step} {step >= first}" for step in range(40)]
    (finding,) = json.loads((tmp_path / "a.json").read_text())["findings"]
    assert (finding["line"], finding["step"]) == (8, 30)


def test_from_step_with_steps_and_past_the_end(doctor):
    status, out, _ = doctor(FOREVER, "--from-step=5", "--steps", "3")
    assert (status, out.count("stepped\n")) == (1, 8)
    status, out, _ = doctor(HEALTHY, "--from-step", "9")
    assert status == 2 and "ended after 1 step," in out
