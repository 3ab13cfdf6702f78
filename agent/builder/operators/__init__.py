"""Gives a light engine only what it is known to compute as TensorFlow does.

`table` has a row for each TensorFlow operator that an engine may be given. `conform` takes a frozen graph through
`walk`, which refuses it if an operator has no row, and applies what the rows ask for: `rewrites` where the engine's own
kernel is wrong, and `checks` where the engine would answer what TensorFlow refuses. For LiteRT, `lowering`
first restates loops, lists and compound operators in ones that have rows.

A check is a guard: a condition that the export computes as one more output, and that `agent.engines.guarded` reads
after each run. No engine is trusted to fail by itself. The operator therefore still runs on what the guard refuses, so
a kernel that would then write outside its tensor must be handed harmless values instead.

Engines treat NaN and infinity as they please, and differently on each processor. Putting that right would slow every
layer, so a graph becomes two programs. The usual one takes its inputs to be finite, and has a guard wherever `bounds`
finds that it can make a NaN or an infinity of its own. For an ordinary network that is nowhere, and the graph is
converted as it came. The fallback runs the requests that the usual one cannot vouch for, with each operator wrapped by
`nonfinite`. Where there is no fallback, those requests are refused.

tests/operators holds every row against TensorFlow.
"""
