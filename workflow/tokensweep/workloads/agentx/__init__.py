"""The AgentX trace replay."""
