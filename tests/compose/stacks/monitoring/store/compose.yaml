services:
  prometheus:
    image: prom/prometheus:${VERSION}
    volumes: [series:/prometheus, ./rules:/rules:ro]
volumes:
  series:
