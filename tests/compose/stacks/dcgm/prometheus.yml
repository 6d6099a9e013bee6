scrape_configs:
  - job_name: gpus
    static_configs: [{targets: ["exporter:9400"]}]
