"""Each takes float32 pictures in ordinary host memory, and gives float32 scores there."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.cache import TOOLS
from benchmarks.routes import Ask, Route


def engine(route: Route) -> Ask:
    """Our engine in the caller's own process, on the build that the daemon made."""
    from agent import engines
    from model_contracts.build import read_build

    build = read_build(folder := Path(route.address))
    loaded, signature = engines.load(build.choice.engine, folder, build, build.choice.threads), build.signatures[0].name
    return lambda rows: (loaded.run(signature, {"images": rows})["scores"], 1)


def pytorch(route: Route) -> Ask:
    """Eager, channels last, with cuDNN choosing its fastest algorithms. The protocol is the device."""
    sys.path.append(str(TOOLS / "torch"))
    import torch
    from torch.nn import functional

    torch.backends.cudnn.benchmark = True
    weights = {
        name: torch.from_numpy(array).to(route.protocol).half() for name, array in np.load(route.address).items()
    }
    weights = {k: w.contiguous(memory_format=torch.channels_last) if w.ndim == 4 else w for k, w in weights.items()}

    def convolve(x, name, stride=1):
        return functional.conv2d(x, weights[name], weights[f"{name}_bias"], stride, weights[name].shape[-1] // 2)

    @torch.inference_mode()
    def ask(rows):
        x = torch.from_numpy(rows).to(route.protocol).half().permute(0, 3, 1, 2)
        x = functional.max_pool2d(convolve(x, "conv1", 2).relu_(), 3, 2, 1)
        for stage, blocks in ((2, 3), (3, 4), (4, 6), (5, 3)):
            for block in range(1, blocks + 1):
                name, stride = f"conv{stage}_block{block}", 2 if block == 1 and stage > 2 else 1
                inner = convolve(convolve(x, f"{name}_1", stride).relu_(), f"{name}_2").relu_()
                x = convolve(inner, f"{name}_3").add_(convolve(x, f"{name}_0", stride) if block == 1 else x).relu_()
        logits = functional.linear(x.mean((2, 3)), weights["head"], weights["head_bias"])
        return logits.float().softmax(-1).cpu().numpy(), 1

    return ask
