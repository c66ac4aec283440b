"""One model, split by fairscale's Pipe and by ours. It needs ``fairscale``."""

import copy
import threading

import fairscale.nn
import torch
from torch import nn

import pipe_adapter
from pipe_adapter._utils import accelerator


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 4))
    devices = [0, 1] if accelerator.default_count() > 1 else ["cpu", "cpu"]

    before = fairscale.nn.Pipe(copy.deepcopy(model), balance=[2, 2], devices=devices, chunks=4)
    after = pipe_adapter.Pipe(copy.deepcopy(model), balance=[2, 2], devices=devices, chunks=4)

    x = torch.randn(32, 16, device=after.devices[0])
    old, new = before(x), after(x)
    old.square().mean().backward()
    new.square().mean().backward()

    pairs = zip(before.parameters(), after.parameters(), strict=True)
    gradients = max((a.grad - b.grad).abs().max().item() for a, b in pairs)
    print(f"largest output difference from fairscale: {(old - new).abs().max():.1e}")
    print(f"largest gradient difference from fairscale: {gradients:.1e}")
    print("fairscale's keys hold the balance:", list(before.state_dict())[::2])
    print("ours are the plain model's:       ", list(after.state_dict())[::2])


if __name__ == "__main__":
    main()  # In a function, as fairscale's Pipe hangs at exit when it is a global variable.
    # Its workers may still be freeing tensors, which aborts the process if exit comes first.
    for thread in threading.enumerate():
        if thread.name.endswith("(worker)"):
            thread.join(timeout=5)
