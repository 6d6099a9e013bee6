services:
  train:
    image: nvcr.io/nvidia/pytorch:25.02-py3
    command:
      - bash
      - -c
      - |
        echo "rank $$RANK"
        torchrun --nproc-per-node 4 train.py
    cpus: 1.1
    cpu_shares: 512
    cpuset: "0"
    mem_limit: 2g
    memswap_limit: -1
    mem_reservation: 512m
    pids_limit: 4096
    oom_score_adj: 500
    restart: no
    x-gpu: 80GB..
    gpus: [{count: 4}]
