# MoE dispatch and combine between real Gloo ranks, with no GPU.
kind: collectives
device: cpu
backends: [torch]
ep_sizes: [2, 4]
precisions: [bf16, fp8]
ranks_per_node: 2 # On a cluster, EP4 spans two nodes. One machine holds all the ranks.
phases:
  decode: [1, 8, 64, 256]
hidden: 1024
experts: 32
top_k: 4
iterations: 30
warmup: 5
