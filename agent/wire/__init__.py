"""Messages that cross between processes. Nothing here does I/O."""
