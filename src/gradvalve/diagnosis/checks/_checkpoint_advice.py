"""Why a checkpoint's second run differs from its first, and what to write instead."""

from gradvalve.diagnosis.capture.checkpoints import TORCH


def cause_and_fix(randomness: str | None) -> tuple[str, str]:
    if randomness == TORCH:
        return (
            "It draws new random numbers the second time, as dropout does with preserve_rng_state=False.",
            "Pass preserve_rng_state=True, which is the default.",
        )
    if randomness is not None:
        return (
            f"It draws from {randomness}, which a checkpoint does not rewind.",
            "Draw the numbers before the checkpoint and pass them as an argument, or draw them from PyTorch's "
            "default generator (torch.rand).",
        )
    return (
        "Something that the function reads has changed in between: a loop variable that a lambda captures, a flag "
        "such as `training`, a tensor that is overwritten, or a random generator of its own.",
        "Pass what changes as an argument: checkpoint(layer, x, scale), not checkpoint(lambda x: layer(x, scale), "
        "x). Change flags and state only after backward(), and write nothing in place inside the function.",
    )
