services:
  api:
    image: localai/localai:latest-gpu-nvidia-cuda-12
    gpus: [{count: all}]
    networks:
      lab:
        ipv4_address: 172.29.7.10
        aliases: [openai, llm]
networks:
  lab:
    driver: bridge
    driver_opts: {com.docker.network.driver.mtu: 9000}
    ipam:
      config:
        - {subnet: 172.29.7.0/24, gateway: 172.29.7.1, ip_range: 172.29.7.128/25}
