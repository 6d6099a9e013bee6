x-ray: &ray
  image: rayproject/ray:2.43.0-gpu
  shm_size: 8g
  environment: &variables
    RAY_DEDUP_LOGS: 0
    RAY_memory_usage_threshold: 0.9
x-gpu: &one-gpu
  resources:
    reservations:
      devices: [{capabilities: [gpu], count: 1}]
services:
  head:
    <<: *ray
    command: ray start --head --block --dashboard-host=0.0.0.0
    ports: ["8265:8265", "10001"]
    expose: [6379, 10002-10004]
  worker:
    <<: *ray
    command: ray start --address=head:6379 --block
    environment:
      <<: *variables
      RAY_DEDUP_LOGS: 1
    depends_on: [head]
    deploy:
      <<: *one-gpu
      replicas: 3
