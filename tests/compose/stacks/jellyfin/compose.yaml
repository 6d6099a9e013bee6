services:
  jellyfin:
    image: jellyfin/jellyfin
    runtime: nvidia
    environment:
      NVIDIA_VISIBLE_DEVICES: 0,2
      NVIDIA_DRIVER_CAPABILITIES: compute,video,utility
    labels:
      traefik.enable: true
      traefik.http.routers.media.rule: Host(`media.example.org`)
      traefik.http.services.media.loadbalancer.server.port: 8096
    dns: 192.0.2.53
    dns_search: [example.org]
    dns_opt: [use-vc]
    extra_hosts: {nas: 192.0.2.10, printer: ["192.0.2.11", "2001:db8::11"]}
    volumes: [media:/media:ro, cache:/cache:nocopy]
volumes:
  media:
    driver: local
    driver_opts: {type: none, o: bind, device: .}
  cache:
