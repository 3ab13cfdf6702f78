"""Prints MediaPipe's own faces in some pictures, as JSON. It runs apart from the tests, with MediaPipe's protobuf."""

import importlib
import json
import sys
import types
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

folder, far, *paths = sys.argv[1:]
sys.path.insert(0, folder)
# These packages import every solution when they start, and with them OpenCV and TensorFlow.
for name in ("mediapipe", "mediapipe.python.solutions"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [f"{folder}/{name.replace('.', '/')}"]
# Its graph passes through Python's protobuf, which drops the options of a step that it does not know.
for module in sorted(Path(folder).glob("mediapipe/calculators/*/*_pb2.py")):
    if module.parent.name in ("tensor", "tflite", "util"):
        with suppress(ImportError):
            importlib.import_module(f"mediapipe.calculators.{module.parent.name}.{module.stem}")
face_detection = importlib.import_module("mediapipe.python.solutions.face_detection")

pictures = []
with face_detection.FaceDetection(model_selection=int(far)) as detector:
    for path in paths:
        image = Image.open(path)
        faces = []
        for face in detector.process(np.asarray(image)).detections or []:
            box = face.location_data.relative_bounding_box
            corners = np.array([box.xmin, box.ymin, box.xmin + box.width, box.ymin + box.height]).clip(0, 1)
            faces.append([*corners * (image.size * 2), face.score[0]])
        pictures.append(faces)
print(json.dumps(pictures))
