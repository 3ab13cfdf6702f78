"""`fieldmodel demo`: the whole job on one machine, with the real commands."""
