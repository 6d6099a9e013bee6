x-base: &base
  image: ghcr.io/ai-dock/stable-diffusion-webui:latest
  stop_signal: SIGKILL
  gpus: [{device_ids: ["0"]}]
services:
  download:
    image: curlimages/curl
    profiles: [download]
  automatic:
    <<: *base
    profiles: [auto, everything]
    depends_on:
      download: {condition: service_completed_successfully, required: false}
  upscaler:
    <<: *base
    labels: ["project=${COMPOSE_PROJECT_NAME}", bare]
