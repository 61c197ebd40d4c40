# The highest concurrency with p99 TTFT under 2 s and 50 tokens/s per user.
model: {id: Qwen/Qwen3-32B-FP8, precision: fp8}
server:
  engine: vllm
  image: vllm/vllm-openai:v0.33.0
  args: {tensor-parallel-size: 2, max-model-len: 16384}
workloads:
  chat: {kind: fixed, isl: 1024, osl: 256, duration: 120, concurrency: {start: 4, end: 512}}
search:
  slo: {ttft_p99_ms: 2000, tokens_per_s_per_user_p50: 50}
