services:
  nim:
    image: nvcr.io/nim/meta/llama-3.1-8b-instruct:latest
    platform: linux/amd64
    read_only: true
    tmpfs: [/tmp, "/run:size=64m,mode=755"]
    cap_drop: [ALL]
    security_opt: [no-new-privileges, seccomp=profile.json]
    sysctls: [net.core.somaxconn=4096]
    user: "${UID:-1000}"
    cgroup: private
    deploy:
      resources:
        reservations:
          devices: [{driver: cdi, device_ids: [nvidia.com/gpu=1, nvidia.com/gpu=2], capabilities: [gpu]}]
