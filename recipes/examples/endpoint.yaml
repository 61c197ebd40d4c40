# A server that is already running. Its key, if it has one, comes from OPENAI_API_KEY.
model: {id: Qwen/Qwen3-8B} # For the tokenizer; no weights are fetched.
server:
  engine: endpoint
  url: http://127.0.0.1:8000
  gpus: 1 # Only for the per-GPU figures.
workloads:
  1k1k: {kind: fixed, isl: 1024, osl: 1024, concurrency: [1, 4, 16]}
