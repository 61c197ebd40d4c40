# Accuracy of a reasoning model on one GPU. Both evals share one boot.
model: {id: Qwen/Qwen3-8B, precision: bf16}
server:
  engine: vllm
  image: vllm/vllm-openai:v0.33.0
  gpus: 1
  args:
    max-model-len: 32768
    reasoning-parser: qwen3
    enable-auto-tool-choice: true
    tool-call-parser: hermes
evals:
  gsm8k: {kind: lm-eval, task: gsm8k, concurrency: 32, min_score: 0.90}
  # No `min_score`: later runs are held against this one with `--config baseline=`.
  tools: {kind: tool-eval-bench, concurrency: 8}
