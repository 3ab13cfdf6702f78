"""The gRPC port, from the top down: `server`, its `calls`, their HTTP/2 `connections`, and the `nghttp2` library."""
