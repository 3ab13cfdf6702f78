"""What a model must pass before it is served, and the cases that each engine is later proved on.

`probes` runs the model first, and `table` lists the checks that follow. They see it as a `subject`, and import no
TensorFlow. Only `network`, the subject for a graph, does that, with `independence`, `provenance` and `stress`.
"""
