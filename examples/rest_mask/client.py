"""Gets a picture's mask over TensorFlow Serving's REST API: client.py HOST:PORT MODEL PICTURE HEIGHT WIDTH MASK.png"""

import base64
import json
import sys
import urllib.error
import urllib.request
from pathlib import Path


def main(address, model, picture, height, width, mask):
    instance = {
        "image_bytes": {"b64": base64.b64encode(Path(picture).read_bytes()).decode()},
        "original_shape": [int(height), int(width)],
    }
    body = json.dumps({"instances": [instance]}).encode()
    try:
        with urllib.request.urlopen(f"http://{address}/v1/models/{model}:predict", body, timeout=30) as reply:
            # The only output, `output_bytes`, goes unnamed.
            (output_bytes,) = json.load(reply)["predictions"]
            version = reply.headers["fieldmodel-version"]
    except urllib.error.HTTPError as error:
        sys.exit(json.load(error)["error"])
    Path(mask).write_bytes(base64.b64decode(output_bytes["b64"]))
    print(f"Wrote {mask}, from version {version}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
