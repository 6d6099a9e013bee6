services:
  server:
    image: nvcr.io/nvidia/pytorch:25.02-py3
    ipc: shareable
    gpus: all
  nsight:
    image: nvcr.io/nvidia/pytorch:25.02-py3
    network_mode: service:server
    ipc: service:server
    pid: service:server
    security_opt: [systempaths=unconfined]
    gpus: all
