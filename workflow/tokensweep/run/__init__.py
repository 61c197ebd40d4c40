"""What a run stores before it has results: the frozen plan, jobs and raw evidence."""
