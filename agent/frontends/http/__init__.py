"""The HTTP port: its `server`, each request's `head`, `body` and `reply`, and the `connections` that carry them."""
