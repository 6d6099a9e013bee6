version: "3.8"
services:
  triton:
    image: nvcr.io/nvidia/tritonserver:25.02-py3
    command: [tritonserver, --model-repository=/models, --exit-on-error=false]
    shm_size: 1.5gb
    ulimits:
      memlock: -1
      stack: 67108864
      nofile: {soft: 4096, hard: 8192}
    ports: ["8000-8002:8000-8002"]
    volumes: [./repository:/models:ro]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["0", "3"]
              capabilities: [gpu, compute, utility]
