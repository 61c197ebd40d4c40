"""Benchmarks LLM inference servers."""
