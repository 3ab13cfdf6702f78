"""What a model's code may import and still run on every device, one that runs a bundle included."""

import sys

# What the bundles leave out: desktop programs, tests, installers, and what would bring in a library under the GPL.
LEFT_OUT = frozenset({
    "antigravity", "this", "idlelib", "tkinter", "_tkinter", "turtle", "turtledemo", "test", "lib2to3", "ensurepip",
    "venv", "pydoc_data", "readline", "_gdbm", "_dbm", "nis",
})  # fmt: skip
STANDARD = sys.stdlib_module_names - LEFT_OUT
FOR_HOOKS = STANDARD | {"numpy", "model_contracts"}
# TensorFlow brings the last four.
FOR_DEFINITIONS = FOR_HOOKS | {"tensorflow", "keras", "tf_keras", "tf_slim", "absl", "six", "h5py", "google"}
