services:
  whisper:
    image: onerahmet/openai-whisper-asr-webservice:latest
    command: [serve, --cpu]
    environment: {ASR_MODEL: base, ASR_ENGINE: faster_whisper, DEBUG: 1}
    ports: ["9000:9000"]
    volumes: [./cache:/root/.cache, ./audio:/audio]
    dns: 192.0.2.1
    cap_add: [SYS_NICE]
    logging: {driver: json-file, options: {max-size: 1m}}
    ulimits: {nofile: 1024}
