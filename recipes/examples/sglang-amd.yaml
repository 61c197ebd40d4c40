# SGLang on one node of MI355X: snakemake --profile mi355x --config recipes=recipes/examples/sglang-amd.yaml
model: {id: deepseek-ai/DeepSeek-R1-0528, precision: fp8}
server:
  engine: sglang
  image: lmsysorg/sglang:v0.5.12-rocm700-mi35x
  env: {SGLANG_USE_AITER: 1}
  args:
    tp-size: 8
    attention-backend: aiter
    context-length: 16384
    mem-fraction-static: 0.8
    trust-remote-code: true
    enable-metrics: true
workloads:
  8k1k: {kind: fixed, isl: 8192, osl: 1024, range_ratio: 0.8, concurrency: {start: 4, end: 64}}
