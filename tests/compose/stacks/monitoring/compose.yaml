include:
  - store/compose.yaml
services:
  exporter:
    image: nvidia/dcgm-exporter
    runtime: nvidia
    x-gpu-watch: true
    label_file: exporter.labels
    labels: [team=gpu]
  grafana:
    image: grafana/grafana
    profiles: ["", full]
    links: ["prometheus:source", exporter]
    external_links: ["loki:logs"]
    volumes_from: [prometheus]
    configs:
      - {source: sources, target: /etc/grafana/sources.yaml, mode: 0440, uid: "472"}
configs:
  sources:
    content: |
      url: http://source:9090
