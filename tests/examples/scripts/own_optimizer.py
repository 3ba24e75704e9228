"""A hand-written optimizer with a trust ratio, whose state is made on first use, and is saved."""

import copy

import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.optim.optimizer import Optimizer


class Lamb(Optimizer):
    def __init__(self, params, lr=0.05, betas=(0.9, 0.99), eps=1e-3):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def __setstate__(self, state):
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("eps", 1e-3)

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                if p.grad is None:
                    continue
                if p.grad.is_sparse:
                    raise RuntimeError("Lamb takes dense gradients")
                state = self.state[p]
                if len(state) == 0:
                    state["step"] = 0
                    state["mean"] = torch.zeros_like(p, memory_format=torch.preserve_format)
                    state["square"] = torch.zeros_like(p.data)
                state["step"] += 1
                mean, square = state["mean"], state["square"]
                mean.mul_(beta1).add_(p.grad, alpha=1 - beta1)
                square.mul_(beta2).addcmul_(p.grad, p.grad, value=1 - beta2)
                update = mean / (square / (1 - beta2 ** state["step"])).sqrt().add_(group["eps"])
                p.add_(update * (p.norm() / update.norm()).clamp(0, 10), alpha=-group["lr"])
        return loss


def train(prepare, draw, wrap):
    model = prepare(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)))
    optimizer = Lamb(model.parameters())
    schedule = StepLR(optimizer, 2, 0.5)

    @wrap
    def step(optimizer, x):
        def closure():
            optimizer.zero_grad()
            loss = (model(x) - x[:, :1]).square().mean()
            loss.backward()
            return loss

        return optimizer.step(closure).detach()

    losses = []
    for _ in range(4):
        losses.append(step(optimizer, draw(5, 4)))
        schedule.step()
    resumed = Lamb(model.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    losses += [step(resumed, draw(5, 4)) for _ in range(2)]
    return [*losses, *model.parameters(), *(each["mean"] for each in resumed.state.values())]
