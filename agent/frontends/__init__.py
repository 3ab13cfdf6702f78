"""Ways in: each turns one protocol into calls on the data plane."""
