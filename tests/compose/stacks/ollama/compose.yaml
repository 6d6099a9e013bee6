name: chat
services:
  ollama:
    image: ollama/ollama
    container_name: ollama
    tty: true
    pull_policy: missing
    volumes: [models:/root/.ollama]
    environment: {OLLAMA_KEEP_ALIVE: 24h, OLLAMA_NUM_PARALLEL: 4, OLLAMA_FLASH_ATTENTION: true}
    gpus:
      - driver: nvidia
        count: 1
    restart: always
  webui:
    image: ghcr.io/open-webui/open-webui:main
    depends_on: [ollama]
    ports: [3000:8080]
    environment:
      - OLLAMA_BASE_URL=http://ollama:11434
      - WEBUI_SECRET_KEY=
    extra_hosts: ["nas:192.0.2.10"]
    volumes: [webui:/app/backend/data]
volumes:
  models: {}
  webui:
  unused:
