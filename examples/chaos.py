"""Fits the parameter rho of the Lorenz system through 1,000 steps, with four ways to tame the gradient.

Single orbits cannot be matched for that long, so the loss compares a statistic: the mean height of a few orbits with
that of the true system. Its true slope is smooth, but backprop gives that of each orbit, which grows exponentially.

Needs the examples extra: pip install ".[examples]"
"""

import argparse
from functools import partial

import torch

import gradvalve as gv

STEPS, DT, ORBITS = 1000, 0.02, 16
TRUE_RHO, FIRST_RHO = 28.0, 40.0
# The loss sends 1 to each orbit at each step, so this limit is about that many steps' worth.
LIMIT, WINDOW = 30, 30
METHODS = {
    "no clip": {},
    "a clip of the final gradient": {"final": [gv.ClipNorm(STEPS * ORBITS)]},
    f"truncation to {WINDOW} steps": {"truncate": WINDOW},
    "a clip at every step": {"each": [gv.ClipNorm(LIMIT, dim=-1)]},
}


def velocity(rho, point):
    x, y, z = point.unbind(-1)
    return torch.stack([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z], -1)


def step(rho, point, _):
    """The midpoint method. Its output is the height."""
    point = point + DT * velocity(rho, point + DT / 2 * velocity(rho, point))
    return point, point[:, 2]


def heights(rho, compile, **options):
    start = torch.randn(ORBITS, 3) * 5 + torch.tensor([0.0, 0.0, 25.0])
    return gv.scan(partial(step, rho), start, length=STEPS, compile=compile, **options)[1]


def fit(seed, iterations, compile, final=(), each=(), truncate=None):
    """rho after each update, and in the first backward pass the gradient's norm at each step that sent one back."""
    torch.manual_seed(seed)
    target = heights(torch.tensor(TRUE_RHO), compile=False).sum()
    rho, record = torch.tensor(FIRST_RHO, requires_grad=True), gv.Record()
    optimizer = torch.optim.Adam([rho], lr=0.5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    gv.attach(optimizer, grads=[gv.SkipNonFinite(), *final])
    path, norms = [], None
    for _ in range(iterations):
        optimizer.zero_grad()
        found = heights(rho, compile, state_grad=[*each, record], truncate=truncate)
        (found.sum() - target).abs().backward()
        optimizer.step()
        schedule.step()
        path.append(rho.item())
        norms = record.norms if norms is None else norms
    return path, norms


def plot(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    through_time, fits = figure.subplots(1, 2)
    for i, (name, seeds) in enumerate(runs.items()):
        sending = [t for t in range(STEPS - 1, 0, -1) if t % METHODS[name].get("truncate", STEPS)]
        style = {"color": f"C{i}", "linewidth": 1.1}
        through_time.semilogy(sending, seeds[0][1], label=name, linestyle="--" if i == 1 else "-", **style)
        for rhos, _ in seeds:
            fits.plot(rhos, **style)
    through_time.set(
        xlabel="timestep (backprop runs from right to left)", ylabel="norm of the state's gradient"
    )
    fits.axhline(TRUE_RHO, color="0.6", linestyle=":", zorder=0)
    fits.set(xlabel="update", ylabel="rho (dotted: the true value)")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--no-compile", action="store_true", help="slower, but needs no C++ compiler")
    parser.add_argument("--plot", default="chaos.png", help="the picture to write")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.iterations) < 1:
        parser.error("--seeds and --iterations must be at least 1")
    print(f"The last rho's distance from {TRUE_RHO:g}, for each seed. It starts at {FIRST_RHO:g}.")
    runs = {}
    for name, options in METHODS.items():
        runs[name] = [
            fit(seed, arguments.iterations, not arguments.no_compile, **options)
            for seed in range(arguments.seeds)
        ]
        print(f"{name:<30}", *(f"{abs(rhos[-1] - TRUE_RHO):6.2f}" for rhos, _ in runs[name]), flush=True)
    plot(runs, arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
