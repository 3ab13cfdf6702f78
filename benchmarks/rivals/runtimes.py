"""How a rival runs a model. This file is copied into the rival's model folder, and runs in the rival's Python."""

from pathlib import Path


def tensorflow(reference: Path, threads: int):
    """A frozen graph behind a session callable, which is TensorFlow's shortest way in from Python."""
    import tensorflow as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString((reference / "frozen.pb").read_bytes()), name="")
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=threads, inter_op_parallelism_threads=-1)
    session = tf.compat.v1.Session(graph=graph, config=config)
    call = session._make_callable_from_options(CallableOptions(feed=["input:0"], fetch=["output:0"]))
    return lambda rows: call(rows)[0]


def litert(reference: Path, threads: int):
    """One interpreter for each batch size, so that a changing size costs nothing."""
    from ai_edge_litert.interpreter import Interpreter

    ready = {}

    def run(rows):
        if len(rows) not in ready:
            fresh = Interpreter(model_path=str(reference / "model.tflite"), num_threads=threads)
            ends = fresh.get_input_details()[0]["index"], fresh.get_output_details()[0]["index"]
            fresh.resize_tensor_input(ends[0], rows.shape)
            fresh.allocate_tensors()
            ready[len(rows)] = fresh, *ends
        interpreter, first, last = ready[len(rows)]
        interpreter.set_tensor(first, rows)
        interpreter.invoke()
        return interpreter.get_tensor(last)

    return run


def load(engine: str, reference: str, threads: int):
    return {"tensorflow": tensorflow, "litert": litert}[engine](Path(reference), threads)
