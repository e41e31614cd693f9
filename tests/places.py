"""Every place that takes a rule, as a function from (rule, tensors) to what the rule made of them."""

import torch
from torch import nn

import gradvalve as gv


def leaves_like(tensors):
    return [torch.zeros_like(tensor).requires_grad_() for tensor in tensors]


def give_gradients(weights, tensors):
    for weight, tensor in zip(weights, tensors, strict=True):
        weight.grad = tensor.clone()


def called(rule, tensors):
    for one in rule if isinstance(rule, list) else [rule]:
        tensors = one(tensors)
    return tensors


def hook(rule, tensors):
    inputs = leaves_like(tensors)
    with gv.loss_scale(1) if tensors[0].dtype == torch.float16 else torch.enable_grad():
        return torch.autograd.grad(gv.hook(rule, inputs), inputs, tensors)


def scaled_hook(rule, tensors):
    inputs = leaves_like(tensors)
    with gv.loss_scale(4):
        outputs = gv.hook(rule, inputs)
    return [g / 4 for g in torch.autograd.grad(outputs, inputs, [4 * t for t in tensors])]


def module_hook(side):
    def place(rule, tensors):
        inputs, module = leaves_like(tensors), nn.Identity()
        gv.hook_module(module, **{side: rule})
        with gv.loss_scale(1):
            return torch.autograd.grad(module(inputs), inputs, tensors)

    return place


def stepped(optimizer, weights, tensors):
    give_gradients(weights, tensors)
    optimizer.step()
    return [-weight.detach() for weight in weights]


def attached(where):
    def place(rule, tensors):
        weights = leaves_like(tensors)
        optimizer = torch.optim.SGD([{"params": [weight]} for weight in weights], lr=1)
        gv.attach(optimizer, **{where: rule})
        return stepped(optimizer, weights, tensors)

    return place


def state(rule, tensors):
    weights = leaves_like(tensors)
    optimizer = torch.optim.SGD(weights, lr=1, momentum=0.5)
    gv.attach(optimizer, state={"momentum_buffer": rule})
    stepped(optimizer, weights, tensors)
    return [optimizer.state[weight]["momentum_buffer"] for weight in weights]


def chain(rule, tensors):
    weights = leaves_like(tensors)
    return stepped(gv.optim.Chain(weights, rule, gv.optim.LR(1)), weights, tensors)


def mid_chain(rule, tensors):
    weights = leaves_like(tensors)
    return stepped(gv.optim.Chain(weights, gv.optim.Momentum(), gv.optim.LR(1), rule), weights, tensors)


PLACES = {
    "call": called,
    "hook": hook,
    "scaled-hook": scaled_hook,
    "module-inputs": module_hook("inputs"),
    "module-outputs": module_hook("outputs"),
    "grads": attached("grads"),
    "updates": attached("updates"),
    "state": state,
    "chain": chain,
    "mid-chain": mid_chain,
}
