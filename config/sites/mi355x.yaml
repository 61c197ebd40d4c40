# yaml-language-server: $schema=../schemas/site.schema.json
gpu: mi355x
vendor: amd
gpus_per_node: 8
container: pyxis
# cache: /shared/tokensweep    # seen by the login node and every compute node
slurm:
  partition: mi355x
  max_minutes: 480
