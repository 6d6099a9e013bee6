services:
  vllm:
    image: vllm/vllm-openai:${VLLM_TAG:-latest}
    command: >
      --model ${MODEL:?name a model}
      --tensor-parallel-size ${GPUS}
      --override-generation-config '{"temperature": 0.6}'
    environment:
      - HF_TOKEN=${HF_TOKEN}
      - VLLM_API_KEY
      - NOT_SET_ANYWHERE
    ports: ["${PORT:-8000}:8000"]
    volumes: [~/.cache/huggingface:/root/.cache/huggingface]
    ipc: host
    restart: unless-stopped
    healthcheck:
      test: [CMD, curl, -f, "http://localhost:8000/health"]
      interval: 30s
      timeout: 5s
      retries: 20
      start_period: 10m
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${GPUS}
              capabilities: [gpu]
