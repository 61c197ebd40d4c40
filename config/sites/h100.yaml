# yaml-language-server: $schema=../schemas/site.schema.json
gpu: h100
gpus_per_node: 8
container: pyxis
# cache: /shared/tokensweep    # seen by the login node and every compute node
slurm:
  partition: h100
  gres: gpu:h100
  max_minutes: 480
