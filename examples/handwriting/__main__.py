"""Trains Graves's handwriting synthesis network, and writes text with it."""

import argparse
import math
import sys
import textwrap
from pathlib import Path

import torch

from . import drawing, iam
from .lines import Refusal

try:
    from . import synthetic
    from .training import SIZES, Run
except ModuleNotFoundError as missing:
    sys.exit(f'This example needs {missing.name}. Run: pip install ".[examples]"')

NEW_RUN = {"size": "small", "steps": None, "seed": 0, "no_clip": False}
SHOWN = 5


def read(folder):
    if folder is None:
        print("No --data given: the strokes are synthetic, made from a Hershey script font.")
        return synthetic.make()
    lines, left_out = iam.read(Path(folder))
    print(f"Read {len(lines)} lines of handwriting, and left out {len(left_out)} files.")
    for reason in left_out[:SHOWN]:
        print(f"  {reason!r}")
    return lines


def train(arguments):
    given = {name: value for name in NEW_RUN if (value := getattr(arguments, name)) is not None}
    folder = arguments.data and str(arguments.data.resolve())
    if arguments.resume:
        if given.keys() - {"steps"}:
            raise Refusal("A resumed run keeps its size, seed and clips. Only --steps and --data can change.")
        run = Run.load(arguments.checkpoint)
        run.settings |= given | ({"data": folder} if folder else {})
        lines = read(run.settings["data"])
    elif arguments.checkpoint.exists():
        raise Refusal(f"{arguments.checkpoint} exists. Add --resume, or give another --checkpoint.")
    else:
        options, lines = NEW_RUN | given, read(folder)
        size = SIZES[options["size"]]
        settings = {"steps": options["steps"] or size["steps"], "seed": options["seed"], "data": folder}
        run = Run.start(size | settings | {"clip": not options["no_clip"]}, lines)
    run.network.compiles = arguments.compile
    loss = run.train(lines, arguments.checkpoint)
    print(f"After {len(run.losses)} steps: {loss:.3f} nats per point on held-out lines.")
    for name, clip in run.network.clips.items():
        print(f"The clip on the {name} acted in {clip.stats.rate:.1%} of {clip.stats.calls} calls.")
    print(f"Checkpoint: {arguments.checkpoint}")


def sample(arguments):
    if arguments.out.suffix.lower() not in drawing.FORMATS:
        raise Refusal(f"--out must end in {' or '.join(drawing.FORMATS)}.")
    run = Run.load(arguments.checkpoint)
    # The network loses its way in a line that is much longer than those it learnt from.
    wrap = textwrap.TextWrapper(run.settings["longest"], break_long_words=False).wrap
    texts = [row for text in arguments.text for row in wrap(" ".join(text.split()))]
    if not texts:
        raise Refusal("There is no text to write.")
    torch.manual_seed(arguments.seed)
    pace = 3 * run.settings["points_per_character"]
    pens = [
        run.network.write(text, arguments.bias, pace * len(text)) for text in map(run.coding.one_hot, texts)
    ]
    drawing.save([run.coding.restore(pen) for pen in pens], arguments.out)
    source = "IAM-OnDB" if run.settings["data"] else "synthetic strokes"
    print(f"Wrote {arguments.out}, with a network trained for {len(run.losses)} steps on {source}.")


def at_least(kind, least):
    def number(text):
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return value

    return number


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m examples.handwriting", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="{train,sample}")
    training = commands.add_parser("train", help="train a network")
    training.add_argument("--data", type=Path, help="a folder with IAM-OnDB; default: synthetic strokes")
    training.add_argument("--size", choices=SIZES, help="default: small")
    training.add_argument("--steps", type=at_least(int, 1), help="in all; default: as the size has it")
    training.add_argument("--seed", type=int)
    training.add_argument("--no-clip", action="store_true", default=None, help="train without the clips")
    training.add_argument("--compile", action="store_true", help="compile the window layer's loop")
    training.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    sampling = commands.add_parser("sample", help="write text")
    sampling.add_argument("text", nargs="+", help="each argument starts a line")
    sampling.add_argument("--out", type=Path, default=Path("handwriting.svg"), help="an .svg or .png file")
    sampling.add_argument("--bias", type=at_least(float, 0), default=1.0, help="higher is neater; default: 1")
    sampling.add_argument("--seed", type=int, default=0)
    for command, action in ((training, train), (sampling, sample)):
        command.add_argument("--checkpoint", type=Path, default=Path("runs/handwriting.pt"))
        command.set_defaults(action=action)
    arguments = parser.parse_args(argv)
    try:
        arguments.action(arguments)
    except (Refusal, OSError) as refusal:
        sys.exit(str(refusal))
    except KeyboardInterrupt:
        sys.exit("Interrupted. `train --resume` goes on from the last checkpoint.")


if __name__ == "__main__":
    main()
