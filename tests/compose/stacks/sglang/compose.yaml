services:
  sglang:
    image: lmsysorg/sglang:latest
    network_mode: host
    entrypoint: python3 -m sglang.launch_server
    command:
      --model-path meta-llama/Llama-3.1-8B-Instruct
      --port 30000
    ulimits: {memlock: -1}
    healthcheck:
      test: curl -f http://localhost:30000/health || exit 1
    gpus:
      - device_ids: ["1"]
        capabilities: [compute]
