# The leaderboard's settings, on the corpus for models with a context of 256k. Each point takes about two hours.
model: {id: Qwen/Qwen3-Coder-30B-A3B-Instruct, precision: bf16}
server:
  engine: vllm
  image: vllm/vllm-openai:v0.33.0
  gpus: 4
  args:
    tensor-parallel-size: 4
    max-model-len: 262144
    enable-prefix-caching: true
    enable-prompt-tokens-details: true
workloads:
  agentx:
    kind: agentx
    corpus: semianalysisai/cc-traces-weka-062126-256k
    concurrency: [4, 8, 16]
