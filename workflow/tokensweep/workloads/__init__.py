"""What is sent to a server: a `kinds.Kind` for each workload."""
