version: v2
modules:
  - path: protos
    lint:
      use: [STANDARD, COMMENTS]
    breaking:
      use: [FILE]
  # Google's HTTP annotations, unchanged from the Python package googleapis-common-protos 1.76.0.
  - path: third_party/googleapis
    lint:
      ignore: [third_party/googleapis]
