version: v2
modules:
  - path: protos
    lint:
      use: [STANDARD, COMMENTS]
    breaking:
      use: [FILE]
  # google/api/*.proto, which `make protos` and `make lint` take from googleapis-common-protos.
  - path: build/googleapis
