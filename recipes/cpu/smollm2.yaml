# The default sweep: a small real model on llama.cpp, on the CPU. Everything here shares one boot.
model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  precision: q8_0
server:
  engine: llamacpp
  args: {parallel: 4, ctx-size: 8192}
workloads:
  short:
    kind: fixed
    isl: 32
    osl: 32
    concurrency: [1, 2, 4]
    requests: "{{ 4 + 2 * concurrency }}"
    warmup: "{{ concurrency }}"
evals:
  capitals: {kind: lm-eval, task: capitals, concurrency: 4, min_score: 0.7}
