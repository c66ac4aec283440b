"""A denoising U-Net written for torchgpipe, with skip connections and a measured balance.

pipe-adapter run examples/old_torchgpipe_unet.py
"""

import torch
from torch import nn
from torchgpipe import GPipe
from torchgpipe.balance import balance_by_time
from torchgpipe.skip import Namespace, pop, skippable, stash


@skippable(stash=["features"])
class Remember(nn.Module):
    def forward(self, x):
        yield stash("features", x)
        return x


@skippable(pop=["features"])
class Recall(nn.Module):
    def forward(self, x):
        features = yield pop("features")
        return torch.cat([x, features], dim=1)


def conv(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.Tanh())


def unet(depth=2, width=8):
    layers = [conv(width, width)]
    for _ in range(depth):
        level = Namespace()
        down = [conv(width, width), Remember().isolate(level), nn.AvgPool2d(2)]
        up = [nn.Upsample(scale_factor=2), Recall().isolate(level), conv(2 * width, width)]
        layers = down + layers + up
    return nn.Sequential(conv(1, width), *layers, nn.Conv2d(width, 1, 1))


def batch(size=16):
    """Blocky images with noise, and the same without."""
    clean = nn.functional.interpolate(torch.randn(size, 1, 4, 4), size=16)
    return clean + 0.3 * torch.randn_like(clean), clean


def main():
    torch.manual_seed(0)
    layers = unet()
    devices = [0, 1] if torch.cuda.device_count() >= 2 else ["cpu", "cpu"]
    balance = balance_by_time(2, layers, torch.ones(4, 1, 16, 16), timeout=0.1, device=devices[0])
    model = GPipe(layers, balance, devices=devices, chunks=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)

    for step in range(8):
        noisy, clean = batch()
        optimizer.zero_grad()
        denoised = model(noisy.to(model.devices[0]))
        loss = nn.functional.mse_loss(denoised, clean.to(model.devices[-1]))
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
