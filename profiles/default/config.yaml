# Always loaded, and it overrides `--profile` key by key: a cluster's profile must set none of these.
cores: all
keep-going: true
rerun-incomplete: true
# tokensweep has a lock of its own, which ends with its holder and never needs `--unlock`.
nolock: true
show-failed-logs: true
scheduler: greedy
max-jobs-per-timespan: 1000/1s
