services:
  exporter:
    image: nvcr.io/nvidia/k8s/dcgm-exporter:4.1.1-4.0.4-ubuntu22.04
    runtime: nvidia
    environment: [NVIDIA_VISIBLE_DEVICES=all, DCGM_EXPORTER_INTERVAL=5000]
    cap_add: [SYS_ADMIN]
    expose: ["9400"]
    networks: [metrics]
  prometheus:
    image: prom/prometheus:v3.2.1
    configs:
      - {source: scrape, target: /etc/prometheus/prometheus.yml}
    volumes: [series:/prometheus]
    networks:
      metrics:
      front: {aliases: [tsdb], priority: 10}
  grafana:
    image: grafana/grafana
    depends_on: {prometheus: {condition: service_started, restart: true}}
    networks: [front]
    ports: ["3001:3000"]
configs:
  scrape: {file: ./prometheus.yml}
networks:
  metrics: {internal: true, labels: [team=infra]}
  front: {name: dashboards, attachable: true}
volumes:
  series: {name: prometheus-series, labels: {keep: forever}}
