services:
  lab:
    image: quay.io/jupyter/pytorch-notebook:cuda12-latest
    user: 1000:100
    group_add: ["44", 109]
    working_dir: /home/jovyan/work
    hostname: lab
    domainname: example.org
    stdin_open: true
    tty: yes
    env_file:
      - lab.env
      - path: ./absent.env
        required: false
      - path: raw.env
        format: raw
    environment:
      GRANT_SUDO: no
      NB_UMASK: "002"
    command: start-notebook.py --IdentityProvider.token='' --ServerApp.root_dir="/home/jovyan/my work"
    ports: [127.0.0.1:8888:8888, 2222:22]
    volumes:
      - .:/home/jovyan/work
      - /home/jovyan/.cache
    gpus: all
