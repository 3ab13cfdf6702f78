"""`python -m benchmarks.gpu.weights MODEL.keras OUT.npz`: ResNet-50's weights as PyTorch lays them out.

Batch norms are folded into the convolutions before them, as anyone who deploys it would do.
"""

import sys

import keras
import numpy as np


def fold(network) -> dict:
    weights = {}
    for layer in network.layers:
        if name := layer.name.endswith("_conv") and layer.name.removesuffix("_conv"):
            norm = network.get_layer(f"{name}_bn")
            (kernel, bias), (gamma, beta, mean, variance) = layer.get_weights(), norm.get_weights()
            scale = gamma / np.sqrt(variance + norm.epsilon)
            weights[name], weights[f"{name}_bias"] = (
                (kernel * scale).transpose(3, 2, 0, 1),
                (bias - mean) * scale + beta,
            )
    kernel, bias = network.layers[-1].get_weights()
    return weights | {"head": kernel.T, "head_bias": bias}


if __name__ == "__main__":
    np.savez(sys.argv[2], **fold(keras.saving.load_model(sys.argv[1], compile=False)))
