services:
  cpu:
    environment: {WORKERS: 1, DEVICE: cpu}
    volumes: [./cache:/cache]
  cuda:
    extends: {service: cpu}
    environment: {DEVICE: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
