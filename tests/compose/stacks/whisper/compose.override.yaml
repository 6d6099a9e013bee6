services:
  whisper:
    image: onerahmet/openai-whisper-asr-webservice:latest-gpu
    command: [serve]
    environment:
      ASR_MODEL: large-v3
      DEBUG: !reset null
    ports: !override ["9001:9000"]
    volumes: [weights:/root/.cache]
    dns: [192.0.2.2]
    cap_add: [SYS_NICE, IPC_LOCK]
    logging: {driver: local}
    ulimits: {nofile: {soft: 2048, hard: 4096}}
    gpus: all
volumes:
  weights:
