def test_a_graph_that_is_cut_twice_has_no_name_twice(rig, tmp_path):
    code = """
from agent.builder.graph import graphdef
from model_contracts.tensors import TensorSpec

with tf.Graph().as_default() as graph:
    tf.add(v1.placeholder("float32", name="a"), v1.placeholder("float32", name="b"), "sum")
graph, inputs = graph.as_graph_def(), ["a", "b"]
for _ in range(2):
    inputs = list(graphdef.cut(graph, dict.fromkeys(inputs, TensorSpec("x", "float32"))).values())
    assert len(graphdef.by_name(graph)) == len(graph.node)
    graph = graphdef.prune(graph, ["sum"])
"""
    rig.python(tmp_path, code)
