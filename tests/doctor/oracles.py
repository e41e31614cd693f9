"""What a script's `cured()` can ask. An `owner` is a module or a leaf tensor."""

import torch


def _parameters(owners):
    return [x for owner in owners for x in (owner.parameters() if hasattr(owner, "parameters") else [owner])]


def gradient(loss_of, *owners):
    parameters = _parameters(owners)
    for parameter in parameters:
        parameter.grad = None
    loss_of().backward()
    return torch.cat([(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in parameters])


def agrees(loss_of, truth, *owners, tolerance=1e-3):
    """`truth` is the gradient in closed form, or a loss that is the same function and has no singular point."""
    found = gradient(loss_of, *owners)
    expected = gradient(truth, *owners) if callable(truth) else torch.as_tensor(truth).to(found).flatten()
    return (found - expected).norm() <= tolerance * expected.norm()


def learns(loss_of, *owners, rate=0.03):
    """Whether further training takes a third off a positive loss, with no NaN on the way."""
    optimizer, losses = torch.optim.Adam(_parameters(owners), rate), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append((loss := loss_of()).detach())
        loss.backward()
        optimizer.step()
    return torch.stack(losses).isfinite().all() and 0 <= losses[-1] < 2 / 3 * losses[0]
