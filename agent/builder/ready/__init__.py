"""Ready files: a .tflite or an .onnx that is served as it is, by its own runtime. Nothing here imports TensorFlow.

`pipeline` packs and builds one, with the same checks as a graph. `tflite` and `onnx` each know one format, and give a
`model.ReadyModel`. `overrides` lays model.toml over that, and `allowances` measures how far another processor's answers
may be from the publisher's, which are the reference for the proof.
"""
