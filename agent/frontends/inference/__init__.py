"""The Open Inference Protocol, which Triton and KServe speak."""
