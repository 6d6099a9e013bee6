# TypeScript for @grpc/grpc-js, into ./gen. The plugin is the npm package ts-proto.
# docs/clients.md has the templates for Go and Java.
version: v2
plugins:
  - local: protoc-gen-ts_proto
    out: gen
    strategy: all
    opt:
      - outputServices=grpc-js
      - env=node
      - esModuleInterop=true
      - importSuffix=.js
      - forceLong=bigint
