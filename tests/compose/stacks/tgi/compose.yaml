services:
  tgi:
    image: ghcr.io/huggingface/text-generation-inference:3.1.0
    command: --model-id mistralai/Mistral-7B-Instruct-v0.3
    secrets:
      - hub_token
      - {source: hub_token, target: /root/.cache/huggingface/token}
    x-gpu: H100:2
    x-machines: gpu-server, gpu-spare
    stop_grace_period: 1m30s
    stop_signal: SIGINT
    logging:
      driver: json-file
      options: {max-size: 10m, max-file: 3}
secrets:
  hub_token: {file: hub_token.txt}
