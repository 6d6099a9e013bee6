services:
  learning:
    extends: {file: hardware/acceleration.yaml, service: cuda}
    image: ghcr.io/immich-app/immich-machine-learning:${VERSION:-release}-cuda
    environment: [WORKERS=2]
    healthcheck: {disable: false}
  learning-cpu:
    extends: learning
    deploy: !reset
    healthcheck: {disable: true}
