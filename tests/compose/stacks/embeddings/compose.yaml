services:
  embed:
    image: ghcr.io/huggingface/text-embeddings-inference:1.6
    scale: 2
    mem_limit: 1GiB
    deploy:
      mode: replicated
      replicas: 2
      restart_policy: {condition: on-failure, max_attempts: 5}
      resources:
        limits: {cpus: "0.35", memory: 1024M, pids: 200}
        reservations:
          memory: 256M
          devices: [{driver: nvidia, count: "1", capabilities: [gpu], options: {virtualization: false}}]
  balancer:
    image: nginx:alpine
    depends_on: [embed]
    ports: ["8081:80"]
    cpu_period: 100000
    cpu_quota: 50000
