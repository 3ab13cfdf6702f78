"""Settles how a result of kind "detections" reads the graph's outputs. It needs numpy, and no engine.

`layouts` decides from the outputs' names and shapes, and from their values on the samples. `anchors` reads or makes
anchor boxes, and `results` applies both to each result of a build, with its label file. The worker then reads the
outputs in `agent.media.detections`.
"""
