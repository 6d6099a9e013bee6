"""An all-reduce over every process that torchrun has started. It knows nothing of gpufleet."""

import json
import os
from pathlib import Path

import torch
import torch.distributed

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
total = torch.tensor([rank + 1])
torch.distributed.all_reduce(total)
print(f"rank {rank} of {torch.distributed.get_world_size()} has {total.item()}\n", end="", flush=True)
seen = {"node": int(os.environ["GROUP_RANK"]), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", "")}
Path(f"rank-{rank}.json").write_text(json.dumps(seen))
torch.distributed.destroy_process_group()
