"""Restates a frozen graph in plainer operators, before the table is applied to it.

LiteRT has loops and branches, but not TF1's Enter, Switch and Merge. It has no lists of tensors, which every recurrent
layer and `map_fn` collects its results in, and it lacks some compound operators. `tracing` copies such a graph
operation by operation: `flow` finds its loops and branches in either form, `lists` keeps each list in one tensor, and
`table` says how each compound operator is written out.

Nothing here knows an engine's faults. What it writes is ordinary TensorFlow, with an assertion wherever the original
would fail, and the walk then guards and rewrites that like any other graph.
"""
