executor: slurm
# Unlike a profile's `config:`, this survives `--config` on the command line.
configfile: profiles/h100/settings.yaml
jobs: 100
# NFS may take this long to show a file that a compute node wrote.
latency-wait: 120
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 10
slurm-keep-successful-logs: true
# tokensweep tries a preempted job once more itself, and records it.
slurm-no-requeue: true
