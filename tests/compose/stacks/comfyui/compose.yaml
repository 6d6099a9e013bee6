services:
  comfyui:
    image: yanwk/comfyui-boot:cu128-slim
    init: true
    security_opt: [label=type:nvidia_container_t, no-new-privileges:true]
    devices: [nvidia.com/gpu=all]
    environment: [CLI_ARGS=--fast --listen=0.0.0.0]
    ports:
      - {target: 8188, published: "8188", host_ip: 127.0.0.1, protocol: tcp, name: web, app_protocol: http}
    volumes:
      - ./storage:/root:z
      - {type: bind, source: ./output, target: /root/ComfyUI/output}
      - {type: bind, source: ., target: /workflows, read_only: true, bind: {create_host_path: false}}
