services:
  nvidia:
    image: nvidia/cuda:12.8.1-base-ubuntu24.04
    command: tail -f /dev/null
    x-machines: [ gpu-server ]
    gpus: all
