services:
  frigate:
    image: ghcr.io/blakeblackshear/frigate:stable-tensorrt
    shm_size: "512mb"
    devices:
      - source: /dev/zero
        target: /dev/video0
        permissions: rw
    volumes:
      - ./config:/config:cached
      - {type: tmpfs, target: /tmp/cache, tmpfs: {size: 1000000000, mode: 01777}}
    ports: [8971:8971, 8555:8555/tcp, 8555:8555/udp, "[::1]:8554:8554", "9000-9010:1984"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu, video]}]
