# Both harnesses on the CPU: the default recipe's lm-eval task, and three tool scenarios.
extends: ../cpu/smollm2.yaml
workloads: null
evals:
  tools: {kind: tool-eval-bench, scenarios: [TC-01, TC-10, TC-12], concurrency: 3, max_turns: 2}
