"""What `run` can be told, and where things are when it is not."""
