"""The handwriting example: its maths, its reader of IAM-OnDB, and its commands."""

import math
from xml.etree import ElementTree

import pytest
import torch

from examples.handwriting import iam, network
from examples.handwriting.lines import Coding, Line, Refusal, pen_of, strokes_of

pytestmark = pytest.mark.cpu_only
STROKES = [[(1073, 1058), (1072, 1085), (1066, 1117)], [(1176, 1237)], [(1175, 1233), (1010, 1239)]]
TRANSCRIPTION = "OCR:\n\nWhat was printed\n\nCSR:\n\nA café \nto  stop\n\n"


def write_form(folder, form="a01-000u", lines=2, transcription=TRANSCRIPTION, encoding="utf-8"):
    points = ["".join(f'<Point x="{x}" y="{y}" time="1.5"/>' for x, y in stroke) for stroke in STROKES]
    strokes = "".join(f'<Stroke colour="black">{stroke}</Stroke>\n' for stroke in points)
    for name in ("lineStrokes/a01", "ascii/a01"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(1, lines + 1):
        (folder / f"lineStrokes/a01/{form}-{number:02}.xml").write_text(
            '<?xml version="1.0" encoding="ISO-8859-1"?>\n<WhiteboardCaptureSession><WhiteboardDescription>'
            f'<DiagonallyOppositeCoords x="6512" y="1376"/></WhiteboardDescription><StrokeSet>{strokes}'
            "</StrokeSet></WhiteboardCaptureSession>"
        )
    if transcription:
        (folder / f"ascii/a01/{form}.txt").write_bytes(transcription.encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_iam_lines_get_their_own_text_and_offsets(tmp_path, encoding, newline):
    write_form(tmp_path, transcription=TRANSCRIPTION.replace("\n", newline), encoding=encoding)
    lines, left_out = iam.read(tmp_path)
    assert ([line.text for line in lines], left_out) == (["A café", "to stop"], [])
    assert lines[0].pen.tolist() == [
        [0, 0, 0],
        [-1, 27, 0],
        [-6, 32, 1],
        [110, 120, 1],
        [-1, -4, 0],
        [-165, 6, 1],
    ]


def test_unusable_iam_files_are_named_and_left_out(tmp_path):
    write_form(tmp_path)
    write_form(tmp_path, "untold", 1, None)
    write_form(tmp_path, "too-short", 3)
    write_form(tmp_path, "damaged")
    (tmp_path / "lineStrokes/a01/damaged-01.xml").write_text("<Stroke><Point")
    (tmp_path / "lineStrokes/a01/damaged-02.xml").write_text('<a><Stroke><Point x="nan" y="1"/></Stroke></a>')
    lines, left_out = iam.read(tmp_path)
    assert (len(lines), len(left_out)) == (2, 6)
    for reason in ("no untold.txt", "2 lines after 'CSR:'", "damaged-01.xml: unclosed", "x='nan'"):
        assert reason in "\n".join(left_out)
    with pytest.raises(Refusal, match=r"0 usable lines.*ascii-all"):
        iam.read(tmp_path / "lineStrokes")


def test_a_wrapped_transcription_shifts_no_label(tmp_path):
    write_form(tmp_path)
    write_form(tmp_path, "wrapped", transcription="CSR:\nA long\nline\nthe second\n")
    lines, left_out = iam.read(tmp_path)
    assert [line.text for line in lines] == ["A café", "to stop"]
    assert len(left_out) == 2 and all("a line is wrapped" in reason for reason in left_out)


def test_linked_iam_folders_are_read_once(tmp_path):
    write_form(tmp_path / "disk")
    (data := tmp_path / "data").mkdir()
    for name in ("lineStrokes", "ascii"):
        (data / name).symlink_to(tmp_path / "disk" / name)
    (tmp_path / "disk/ascii/loop").symlink_to(data)
    lines, left_out = iam.read(data)
    assert ([line.text for line in lines], left_out) == (["A café", "to stop"], [])


def test_strokes_survive_the_trip_through_the_networks_input():
    line = Line("ab", pen_of(STROKES))
    coding = Coding.of([line])
    restored = strokes_of(coding.restore(coding.batch([line]).pen[:, 0]).round())
    assert restored == [[[x - 1073, y - 1058] for x, y in stroke] for stroke in STROKES]


def test_the_likelihood_is_that_of_a_mixture_of_correlated_gaussians():
    raw, pen = torch.randn(7, 1 + 6 * 3, dtype=torch.float64), torch.randn(7, 3, dtype=torch.float64)
    pen[:, 2] = pen[:, 2] > 0
    choice, mean_x, mean_y, log_x, log_y, tilt = raw[:, 1:].chunk(6, 1)
    across = tilt.tanh() * log_x.exp() * log_y.exp()
    covariance = torch.stack([(2 * log_x).exp(), across, across, (2 * log_y).exp()], -1).unflatten(-1, (2, 2))
    d = torch.distributions
    gaussians = d.MultivariateNormal(torch.stack([mean_x, mean_y], -1), covariance)
    expected = d.MixtureSameFamily(d.Categorical(logits=choice), gaussians).log_prob(pen[:, :2])
    expected += d.Bernoulli(logits=raw[:, 0]).log_prob(pen[:, 2])
    torch.testing.assert_close(network.log_likelihood(raw, pen), expected)


def test_the_bias_narrows_what_is_drawn():
    raw = torch.tensor([0, 0, 1, -2, math.log(2), math.log(3), math.atanh(0.8)])
    points = torch.stack([network.draw(raw, math.log(2)) for _ in range(1500)])[:, :2]
    torch.testing.assert_close(points.mean(0), torch.tensor([1.0, -2.0]), rtol=0, atol=0.15)
    torch.testing.assert_close(points.T.cov(), torch.tensor([[1, 1.2], [1.2, 2.25]]), rtol=0.15, atol=0)


def test_padding_and_stepping_change_nothing_and_every_clip_is_in_place():
    lines = [Line("ab", pen_of(STROKES)), Line("b", pen_of(STROKES[:1]))]
    coding = Coding.of(lines)
    model = network.Synthesis(3, hidden=6, layers=3, gaussians=20, windows=10)
    batch = coding.batch(lines)
    torch.testing.assert_close(model.loss(batch), sum(model.loss(coding.batch([line])) for line in lines))
    whole, (_, _, state) = model(batch.pen, batch.text)[0], model(batch.pen[:4], batch.text)
    assert whole.shape == (6, 2, 121)
    torch.testing.assert_close(model(batch.pen[4:], batch.text, state)[0], whole[4:])
    (1e9 * model.loss(batch)).backward()
    assert model.output.bias.grad.abs().max() <= 100 * 9
    assert {name: clip.stats.calls for name, clip in model.clips.items()} == {
        "gates": 18,
        "window": 6,
        "outputs": 1,
    }


@pytest.mark.heavy
def test_synthetic_lines_spell_their_text():
    from examples.handwriting import synthetic

    lines = synthetic.make(200)
    assert set("".join(line.text for line in lines)) == set(" abcdefghijklmnopqrstuvwxyz")
    for line in lines:
        assert line.pen[-1, 2] == 1
        assert line.pen[:, 2].sum() > line.text.count(" ") + line.text.count("i")


@pytest.mark.heavy
def test_the_commands_train_resume_exactly_and_write(tmp_path, monkeypatch, capsys):
    from examples.handwriting import training
    from examples.handwriting.__main__ import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "SAVE_EVERY", 3)
    for form in "abcd":
        write_form(tmp_path / "iam", form)
    train = ["train", "--data", "iam", "--steps", "8"]
    main([*train, "--checkpoint", "whole.pt"])

    def interrupt(run, batch, step=training.Run._step):
        if len(run.losses) == 4:
            raise KeyboardInterrupt
        step(run, batch)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="--resume"):
        patch.setattr(training.Run, "_step", interrupt)
        main(train)
    with pytest.raises(SystemExit, match="exists"):
        main(train)
    main(["train", "--resume"])
    whole, resumed = (torch.load(name) for name in ("whole.pt", "runs/handwriting.pt"))
    torch.testing.assert_close(resumed["network"], whole["network"], rtol=0, atol=0)
    assert resumed["losses"] == whole["losses"]
    assert whole["losses"][-1] < whole["losses"][0]

    main(["sample", "a café", "top"])
    assert ElementTree.parse("handwriting.svg").find("{*}path").get("d").count("M") >= 2
    main(["sample", "stop", "--out", "new/stop.png", "--bias", "2"])
    assert (tmp_path / "new/stop.png").read_bytes().startswith(b"\x89PNG")
    for wrong, message in [
        (["sample", "xyz"], "never saw 'xyz'"),
        (["sample", " "], "no text"),
        (["sample", "a", "--out", "a.pdf"], "must end in"),
        (["sample", "a", "--checkpoint", "handwriting.svg"], "not a checkpoint"),
        (["train", "--resume", "--checkpoint", "none.pt"], "no checkpoint"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(wrong)
    main(["train", "--steps", "1", "--checkpoint", "synthetic.pt"])
    assert "synthetic" in capsys.readouterr().out
