# DeepSeek-V3's MoE layer (the default shape) on two pools. Each pool is a site in config/sites/.
#   snakemake --profile h100 --config recipes=recipes/collectives/h100-mi355x.yaml pools=h100 ep_sizes=8
kind: collectives
backends: [torch, deepep, mori]
modes: [normal, low-latency]
ep_sizes: [8, 16]
precisions: [bf16, fp8]
phases:
  decode: {start: 1, end: 512}
  prefill: {start: 1024, end: 8192}
pools:
  h100:
    image: lmsysorg/sglang:v0.5.12-cu130
  mi355x:
    image: rocm/sgl-dev:sglang-0.5.14-rocm720-mi35x-mori-0701
