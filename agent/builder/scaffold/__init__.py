"""Writes a model.toml for a folder, by trying what its files suggest until something builds and answers.

`choosing` goes through `proposals`, the ways in which TensorFlow could serve the folder:

- For a graph, `flow` and `nodes` find its ends.
- For source, `source` and `calls` guess at entries and arguments. `definitions` searches for the call whose variables
  were saved, which `fitting` measures.
- `proof` builds a proposal as `check` would, and `scaling` asks the result what it does to pictures.

All that runs the team's code or a graph goes through `trials`.

A .tflite or an .onnx describes itself, so `ready` has nothing to search for. It must work without TensorFlow, and so
must what both ways end in: `completion`, `pixels` and `template`.
"""
