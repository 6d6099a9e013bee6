services:
  pytorch:
    image: rocm/pytorch:latest
    devices: [/dev/kfd, /dev/dri]
    group_add: [video]
    cap_add: [SYS_PTRACE]
    security_opt: [seccomp:unconfined]
    ipc: host
    privileged: true
    shm_size: 16G
    environment:
      HSA_OVERRIDE_GFX_VERSION: 11.0.0
    command: sleep infinity
