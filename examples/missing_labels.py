"""Regression on three targets, a third of whose labels are missing and stored as NaN.

`nanmean` gives the right loss, and stock PyTorch still turns the weights into NaN. With `gv.respect_masks` the
same code trains to the weights that filtering the labels by hand gives.
"""

import torch
from torch import nn

import gradvalve as gv


def make_data():
    torch.manual_seed(0)
    features = torch.randn(256, 5, dtype=torch.float64)
    labels = (features @ torch.randn(5, 3, dtype=torch.float64)).tanh()
    return features, labels.masked_fill(torch.rand(labels.shape) < 1 / 3, torch.nan)


def stock(predictions, labels):
    return (predictions - labels).square().nanmean()


def respected(predictions, labels):
    return gv.respect_masks(stock(predictions, labels))


def filtered(predictions, labels):
    known = ~labels.isnan()
    return (predictions[known] - labels[known]).square().mean()


def train(loss_function, features, labels, steps=300):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 3)).double()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_function(model(features), labels)
        loss.backward()
        optimizer.step()
    return loss.item(), nn.utils.parameters_to_vector(model.parameters()).detach()


def main():
    data = make_data()
    runs = {"filtered by hand": filtered, "stock nanmean": stock, "gv.respect_masks": respected}
    results = {name: train(loss_function, *data) for name, loss_function in runs.items()}
    _, by_hand = results["filtered by hand"]
    print(f"{'':18}{'final loss':>12}{'largest weight difference':>28}")
    for name, (loss, weights) in results.items():
        print(f"{name:18}{loss:12.6f}{(weights - by_hand).abs().max():28.1e}")


if __name__ == "__main__":
    main()
