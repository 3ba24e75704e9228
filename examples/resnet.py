"""A residual network with a schedule and checkpoints. A second run resumes the first."""

from pathlib import Path

from mnist import MNIST, parse_arguments

import tilegrad as torch
import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad.utils.data import DataLoader, random_split

CHECKPOINT = Path("resnet.pt")


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential(
            nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        )

    def forward(self, x):
        out = F.relu(self.bn1(self.conv1(x)), inplace=True)
        out = self.bn2(self.conv2(out))
        out += self.shortcut(x)
        return F.relu(out)


def resnet(width):
    blocks = Block(1, width, 2), Block(width, 2 * width, 2)
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10))
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return model


@torch.inference_mode()
def top_accuracies(model, loader, device):
    """The share of labels that are the first guess, and that are among the first three."""
    model.eval()
    hits = torch.zeros(3, device=device)
    for images, labels in loader:
        _, guesses = model(images.to(device)).topk(3, dim=1)
        hits += guesses.eq(labels.to(device).view(-1, 1)).float().sum(0)
    top1, _, top3 = (hits.cumsum(0) / len(loader.dataset)).tolist()
    return top1, top3


def main():
    args = parse_arguments(__doc__, epochs=10)
    torch.manual_seed(0)
    device = torch.device(args.device)
    train_set, valid_set = random_split(
        MNIST(args, True), [0.8, 0.2], torch.Generator().manual_seed(0)
    )
    train_loader = DataLoader(train_set, args.batch_size, True, num_workers=1, drop_last=True)
    valid_loader = DataLoader(valid_set, args.batch_size)

    model = resnet(args.width).to(device)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, milestones=[6, 9])
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if CHECKPOINT.exists():
        checkpoint = torch.load(CHECKPOINT, map_location=device, weights_only=False)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    def step(images, labels):
        optimizer.zero_grad(set_to_none=True)
        loss = criterion(model(images), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=5)
        optimizer.step()
        return loss.detach()

    step = torch.compile(step) if args.compile else step
    for epoch in range(scheduler.last_epoch + 1, args.epochs + 1):
        model.train()
        losses = [step(x.to(device), y.to(device)).item() for x, y in train_loader]
        scheduler.step()
        loss = sum(losses) / len(losses)
        top1, top3 = top_accuracies(model, valid_loader, device)
        print(f"epoch {epoch}: loss {loss:.4f}, top 1 {top1:.1%}, top 3 {top3:.1%}")
        torch.save({name: part.state_dict() for name, part in parts.items()}, CHECKPOINT)


if __name__ == "__main__":
    main()
