"""TensorFlow Serving's REST API and gRPC services."""
