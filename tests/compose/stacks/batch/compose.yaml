services:
  render:
    image: linuxserver/blender
    network_mode: none
    uts: host
    userns_mode: host
    devices: [/dev/nvidia1, /dev/nvidiactl, /dev/nvidia-uvm]
    command: blender -b "my scene.blend" -o //frame_\#\#\# -a
  idle:
    image: linuxserver/blender
    scale: 0
