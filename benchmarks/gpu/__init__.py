"""`make bench-gpu`: ResNet-50 in FP16, on our xla engine and on PyTorch."""
