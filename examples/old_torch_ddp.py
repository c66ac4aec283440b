"""Two copies of a two-GPU pipe, kept in step by DistributedDataParallel over NCCL.

pipe-adapter run --cpu examples/old_torch_ddp.py
"""

import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import rpc
from torch.distributed.pipeline.sync import Pipe
from torch.nn.parallel import DistributedDataParallel

COPIES = 2


def train(rank, folder):
    first, last = 2 * rank, 2 * rank + 1
    torch.cuda.set_device(first)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/rpc{rank}", _channels=["cuda_ipc", "cuda_basic"]
    )
    rpc.init_rpc("worker", rank=0, world_size=1, rpc_backend_options=options)
    dist.init_process_group("nccl", f"file://{folder}/group", rank=rank, world_size=COPIES)

    torch.manual_seed(rank)  # DDP hands rank 0's weights to the others.
    front = nn.Sequential(nn.Linear(8, 32), nn.ReLU()).to(first)
    back = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)).to(f"cuda:{last}")
    model = DistributedDataParallel(Pipe(nn.Sequential(front, back), chunks=4, checkpoint="never"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    for step in range(6):
        x = torch.randn(32, 8).to(torch.device(first))
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x).local_value(), x.sum(1, keepdim=True).to(last))
        loss.backward()
        optimizer.step()
        total = loss.detach().cuda()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step} loss {total.item() / COPIES:.6f}", flush=True)

    rpc.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    if torch.cuda.device_count() < 2 * COPIES:
        sys.exit("This program needs four GPUs.")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, args=(folder,), nprocs=COPIES)
