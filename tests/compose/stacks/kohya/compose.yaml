services:
  gui:
    image: example/kohya:latest
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: final
      args:
        UID: 1000
        SET:
      labels: [org.example.part=gui]
      cache_from: [example/kohya:cache]
      cache_to: [type=inline]
      shm_size: 1g
      extra_hosts: ["mirror:192.0.2.1"]
      ulimits: {nofile: 4096}
      additional_contexts:
        tools: ../tools
    develop:
      watch: [{action: rebuild, path: .}]
    volumes:
      - ./dataset:/dataset
      - ./dataset/logs:/app/logs
      - ${HF_HOME:-$HOME/.cache/huggingface}:/root/.cache/huggingface
    mac_address: 02:42:ac:11:00:02
    ulimits: {core: 0}
    blkio_config:
      device_read_bps: [{path: /dev/null, rate: 12mb}]
    gpus: [{driver: nvidia, count: 1}]
  board:
    build: ./board
    command: tensorboard --logdir=/logs && echo never
    volumes: [./dataset/logs:/logs:ro]
    deploy:
      placement: {constraints: [node.role==manager]}
