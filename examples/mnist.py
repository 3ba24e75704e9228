"""Classify MNIST, or any images in its format. But for the imports, this is a PyTorch script."""

import argparse
import gzip
from pathlib import Path

import numpy as np

import tilegrad as torch
import tilegrad.nn as nn
import tilegrad.nn.functional as F
import tilegrad.optim as optim
from tilegrad.utils.data import DataLoader, Dataset

SAMPLE = Path(__file__).parents[1] / "src" / "tilegrad" / "data" / "fashion_sample"


def parse_arguments(description, epochs):
    """The options that all these examples share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=SAMPLE, help="a folder of gzipped IDX files")
    parser.add_argument("--samples", type=int, help="use only so many images")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--width", type=int, default=16, help="the first layer's channels")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compile", action="store_true", help="compile the step, which is faster")
    return parser.parse_args()


def read_idx(path, header):
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


class MNIST(Dataset):
    def __init__(self, args, train):
        prefix = "train" if train else "t10k"
        images = read_idx(args.data / f"{prefix}-images-idx3-ubyte.gz", header=16)
        labels = read_idx(args.data / f"{prefix}-labels-idx1-ubyte.gz", header=8)
        self.images = torch.tensor(images.reshape(-1, 1, 28, 28)[: args.samples]).float() / 255
        self.labels = labels[: args.samples]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index], int(self.labels[index])


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(1, width, 5)
        self.conv2 = nn.Conv2d(width, 2 * width, 5)
        self.dropout = nn.Dropout(0.25)
        self.fc = nn.Linear(2 * width * 4 * 4, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        x = self.dropout(torch.flatten(x, 1))
        return F.log_softmax(self.fc(x), dim=1)


def evaluate(model, device, loader):
    model.eval()
    loss, correct = 0, 0
    with torch.no_grad():
        for data, target in loader:
            data, target = data.to(device), target.to(device)
            output = model(data)
            loss += F.nll_loss(output, target, reduction="sum").item()
            prediction = output.argmax(dim=1, keepdim=True)
            correct += prediction.eq(target.view_as(prediction)).sum().item()
    return loss / len(loader.dataset), correct / len(loader.dataset)


def main():
    args = parse_arguments(__doc__, epochs=3)
    torch.manual_seed(1)
    device = torch.device(args.device)
    options = {"batch_size": args.batch_size, "pin_memory": device.type == "cuda"}
    train_loader = DataLoader(MNIST(args, train=True), shuffle=True, **options)
    test_loader = DataLoader(MNIST(args, train=False), **options)
    model = Net(args.width).to(device)
    optimizer = optim.Adadelta(model.parameters(), lr=1.0)
    scheduler = optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)

    def step(data, target):
        optimizer.zero_grad()
        F.nll_loss(model(data), target).backward()
        optimizer.step()

    step = torch.compile(step) if args.compile else step
    for epoch in range(1, args.epochs + 1):
        model.train()
        for data, target in train_loader:
            step(data.to(device), target.to(device))
        scheduler.step()
        loss, accuracy = evaluate(model, device, test_loader)
        print(f"epoch {epoch}: loss {loss:.4f}, accuracy {accuracy:.1%}")
    torch.save(model.state_dict(), "mnist.pt")


if __name__ == "__main__":
    main()
