"""A PyTorch training script. test_like_pytorch.py also runs it with only its imports changed."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(2, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        )
        self.conv = nn.Conv2d(8, 8, 3, padding=1, groups=2)
        self.head = nn.Linear(8 * 3 * 3, 5)

    def forward(self, x):
        x = self.stem(x)
        y = self.conv(x)
        y += x
        y = F.max_pool2d(torch.tanh(y), 2)
        return self.head(y.reshape(y.size(0), -1))


def train(device, wrap):
    """Everything that training leaves behind, after each epoch. `wrap` may compile the step."""
    random = np.random.default_rng(0)
    model = Net().to(device)
    with torch.no_grad():
        for parameter in model.parameters():
            values = random.normal(0, 0.2, tuple(parameter.shape)).astype(np.float32)
            parameter.copy_(torch.tensor(values, device=device))
    images = random.normal(size=(11, 2, 6, 7)).astype(np.float32)
    labels = random.integers(0, 5, 11)
    body = [*model.stem.parameters(), *model.conv.parameters()]
    optimizers = [
        optim.SGD(body, lr=0.05, momentum=0.9, weight_decay=0.01),
        optim.AdamW(model.head.parameters(), lr=0.01, eps=1e-3),
    ]
    schedule = optim.lr_scheduler.StepLR(optimizers[1], step_size=2, gamma=0.5)

    @wrap
    def step(x, y):
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss

    def epoch(starts):
        batches = [(images[start : start + 4], labels[start : start + 4]) for start in starts]
        losses = [step(*(torch.tensor(x, device=device) for x in batch)) for batch in batches]
        schedule.step()
        state = {"loss": dict(enumerate(losses)), "model": model.state_dict()}
        state["gradient"] = {n: x.grad for n, x in model.named_parameters() if x.grad is not None}
        for number, optimizer in enumerate(optimizers):
            for index, held in optimizer.state_dict()["state"].items():
                state[f"optimizer {number} {index}"] = held
        return {
            f"{kind} {name}": tensor.detach().cpu().numpy().copy()
            for kind, tensors in state.items()
            for name, tensor in tensors.items()
        }

    history = {"short last batch": epoch([0, 4, 8])}
    optimizers[0].param_groups[0]["lr"] = 0.02
    history["changed learning rate"] = epoch([0, 4, 8])
    model.conv.weight.requires_grad = False
    history["frozen weight"] = epoch([0, 4])
    model.conv.weight.requires_grad = True
    model.eval()
    history["eval mode"] = epoch([0, 4])
    model.train()
    history["training again"] = epoch([4, 8])
    return history
