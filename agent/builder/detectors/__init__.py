"""Settles how a result of kind "detections" reads the graph's outputs. It needs numpy, and no engine.

`layouts` decides from the outputs' names and shapes, and from their values on the samples. `anchors` reads or makes
anchor boxes, and `release` joins both to a build and its label files.
"""
