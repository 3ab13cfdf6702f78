"""The Windows side of `agent.host`. Only the modules of that package import these."""
