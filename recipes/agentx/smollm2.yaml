# A rehearsal of AgentX on the CPU: three made-up sessions, played by each client.
name: smollm2-agentx
model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  precision: q8_0
server:
  engine: llamacpp
  args: {parallel: 4, ctx-size: 8192}
workloads:
  native: {kind: agentx, traces: sessions.jsonl, concurrency: [1, 2], duration: 15, warmup: 1}
  reference: {kind: agentx, traces: sessions.jsonl, concurrency: 2, duration: 15, warmup: 1, client: reference}
