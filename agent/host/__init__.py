"""All that is Linux: processes, confinement, durable files."""
