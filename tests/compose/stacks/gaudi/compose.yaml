services:
  tgi:
    image: ghcr.io/huggingface/tgi-gaudi:2.3.1
    runtime: habana
    environment:
      HABANA_VISIBLE_DEVICES: all
      OMPI_MCA_btl_vader_single_copy_mechanism: none
    cap_add: [SYS_NICE]
    ipc: host
