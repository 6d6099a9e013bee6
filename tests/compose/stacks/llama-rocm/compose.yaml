services:
  llama:
    image: ghcr.io/ggml-org/llama.cpp:server-rocm
    devices:
      - /dev/kfd:/dev/kfd
      - /dev/dri/renderD136:/dev/dri/renderD136
      - /dev/null:/dev/spare:r
    command: [-m, /models/model.gguf, -ngl, "99", --port, "8080"]
    volumes: [./models:/models]
    ports: [8080]
    restart: on-failure:3
