"""An image classifier written for fairscale's Pipe, with deferred batch norm.

pipe-adapter run examples/old_fairscale.py
"""

import fairscale
import torch
from torch import nn


def block(inputs, outputs):
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]


def batch(size=32):
    """Noise with one brighter quadrant, and the number of that quadrant."""
    labels = torch.randint(4, (size,))
    quadrants = nn.functional.one_hot(labels, 4).float().view(size, 1, 2, 2)
    return nn.functional.interpolate(quadrants, size=8) + torch.randn(size, 1, 8, 8), labels


def main():
    torch.manual_seed(0)
    layers = nn.Sequential(*block(1, 8), *block(8, 8), nn.Flatten(), nn.Linear(8 * 8 * 8, 4))
    devices = [0, 1] if torch.cuda.device_count() >= 2 else ["cpu", "cpu"]
    model = fairscale.nn.Pipe(layers, [3, 5], devices=devices, chunks=4, deferred_batch_norm=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    def loss_on(images, labels):
        scores = model(images.to(model.devices[0]))
        return nn.functional.cross_entropy(scores, labels.to(model.devices[-1]))

    for step in range(8):
        optimizer.zero_grad()
        loss = loss_on(*batch())
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.6f}")

    model.eval()
    with torch.no_grad():
        print(f"validation loss {loss_on(*batch()).item():.6f}")


if __name__ == "__main__":
    main()
