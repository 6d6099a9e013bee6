services:
  metal:
    image: ghcr.io/tenstorrent/tt-metal/tt-metalium:latest
    devices: [/dev/tenstorrent/0:/dev/tenstorrent/0]
    cap_add: [SYS_NICE]
    shm_size: 32G
    environment: {ARCH_NAME: wormhole_b0}
