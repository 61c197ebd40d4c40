# Tunes llama.cpp on the CPU. The answer is results/<run>/tune-cpu/search.md, with best.yaml beside it.
name: tune-cpu
model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  precision: q8_0
server:
  engine: llamacpp
  args: {parallel: 1, ctx-size: 4096}
workloads:
  short: {kind: fixed, isl: 16, osl: 32, concurrency: 4, requests: 16, warmup: 2}
evals:
  capitals: {kind: lm-eval, task: capitals, concurrency: 4, min_score: 0.7}
variants:
  small-batches: {server: {args: {ubatch-size: 4}}}
tune:
  objective: output_tokens_per_s
  slo: {ttft_p50_ms: 20000}
  grid: {parallel: [1, 2, 4]}
  finalists: 2
  boot_noise: 0.05       # a shared CPU is noisier than a GPU node
  accuracy_margin: 0.07  # two of this eval's thirty questions
  budget_gpu_hours: 0.25 # without GPUs, hours
