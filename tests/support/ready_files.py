"""Writes small .tflite and .onnx files directly, which takes milliseconds where a converter takes seconds."""

import io
import zipfile

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

WEIGHTS = np.random.default_rng(0).normal(size=(10, 768)).astype(np.float32) / 10
LABELS = [f"thing {letter}" for letter in "abcdefghij"]


def made(kind, **fields):
    table = getattr(schema, f"{kind}T")()
    vars(table).update(fields)
    return table


class Tflite:
    def __init__(self):
        self.model = made("Model", version=3, buffers=[made("Buffer")], operatorCodes=[], subgraphs=[], metadata=[])
        self.model.signatureDefs = []
        self.archive = b""
        self.subgraph()

    def subgraph(self):
        self.graph = made("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        self.model.subgraphs.append(self.graph)

    def _buffer(self, data):
        self.model.buffers.append(made("Buffer", data=np.frombuffer(data, np.uint8)))
        return len(self.model.buffers) - 1

    def tensor(self, name, shape=(), dtype="float32", scale=None, zero=0, value=None):
        shape = shape if value is None else value.shape
        kind = getattr(schema.TensorType, (dtype if value is None else value.dtype.name).upper())
        tensor = made("Tensor", name=name, shape=[max(size, 1) for size in shape], type=kind)
        tensor.shapeSignature = list(shape) if -1 in shape else None
        tensor.buffer = 0 if value is None else self._buffer(value.tobytes())
        if scale:
            tensor.quantization = made("QuantizationParameters", scale=[scale], zeroPoint=[zero])
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add(self, name, inputs, outputs, options=None, custom=None, version=1, **fields):
        number = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code = made("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127), version=version)
        code.customCode = name if number == schema.BuiltinOperator.CUSTOM else None
        self.model.operatorCodes.append(code)
        operator = made("Operator", opcodeIndex=len(self.model.operatorCodes) - 1, inputs=inputs, outputs=outputs)
        if options:
            operator.builtinOptions = made(options, **fields)
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        operator.customOptions = custom and list(flexbuffers.Dumps(custom))
        self.graph.operators.append(operator)

    def ends(self, inputs, outputs, signature=None):
        """With a `signature`, they are dicts by its names."""
        if signature:
            maps = [[made("TensorMap", name=k, tensorIndex=v) for k, v in each.items()] for each in (inputs, outputs)]
            index = len(self.model.subgraphs) - 1
            self.model.signatureDefs.append(
                made("SignatureDef", inputs=maps[0], outputs=maps[1], signatureKey=signature, subgraphIndex=index)
            )
            inputs, outputs = inputs.values(), outputs.values()
        self.graph.inputs = list(inputs)
        self.graph.outputs = list(outputs)
        return self

    def note(self, name, data):
        self.model.metadata.append(made("Metadata", name=name, buffer=self._buffer(data)))
        return self

    def describe(self, mean, std, labels, labelled=0):
        """TFLite metadata for a picture that goes in, and for the labels of one output."""
        builder = flatbuffers.Builder()

        def table(slots):
            builder.StartObject(max(slots, default=0) + 1)
            for slot, value in slots.items():
                if isinstance(value, bytes):
                    builder.PrependUint8Slot(slot, value[0], 0)
                else:
                    builder.PrependUOffsetTRelativeSlot(slot, value, 0)
            return builder.EndObject()

        def tables(*offsets):
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()

        numbers = [builder.CreateNumpyVector(np.float32(each)) for each in (mean, std)]
        units = tables(table({0: b"\1", 1: table(dict(enumerate(numbers)))}))
        picture = table({3: table({0: b"\2", 1: table({})}), 4: units})
        scores = table({6: tables(table({0: builder.CreateString("names.txt"), 2: b"\2"}))})
        outputs = tables(*[table({}) for _ in range(labelled)], scores)
        builder.Finish(table({3: tables(table({2: tables(picture), 3: outputs}))}), b"M001")
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
            files.writestr("names.txt", "\n".join(labels))
        self.archive = archive.getvalue()
        return self.note("TFLITE_METADATA", bytes(builder.Output()))

    def write(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(builder.Output()) + self.archive)
        return path


def classifier(dtype="float32", weights=WEIGHTS, rows=1, scale=1 / 255, zero=0):
    """Ten scores for a picture of 16 by 16. A quantised one's `zero` is counted from the least integer."""
    file = Tflite()
    if dtype == "float32":
        pixels = file.tensor("pixels", (rows, 16, 16, 3))
        kernel = file.tensor("kernel", value=weights)
        scores = file.tensor("scores", (rows, 10))
    else:
        least = np.iinfo(dtype).min
        pixels = file.tensor("pixels", (rows, 16, 16, 3), dtype, scale, least + zero)
        steps = (np.rint(weights / 0.004).clip(-127, 127) + least + 128).astype(dtype)
        kernel = file.tensor("kernel", scale=0.004, zero=least + 128, value=steps)
        scores = file.tensor("scores", (rows, 10), dtype, 0.05, least + 128)
    file.add("FULLY_CONNECTED", [pixels, kernel, -1], [scores], "FullyConnectedOptions")
    return file.ends([pixels], [scores])


def detector():
    """Three boxes side by side, whose scores for two classes are the first six values of the picture."""
    file = Tflite()
    pixels = file.tensor("pixels", (1, 16, 16, 3))
    flat = file.tensor("flat", (1, 6))
    file.add("FULLY_CONNECTED", [pixels, file.tensor("pick", value=np.eye(6, 768, dtype="f")), -1], [flat])
    scores = file.tensor("class scores", (1, 3, 2))
    file.add("RESHAPE", [flat, file.tensor("shape", value=np.int32([1, 3, 2]))], [scores])
    offsets = file.tensor("offsets", value=np.zeros((1, 3, 4), "f"))
    anchors = file.tensor("anchors", value=np.float32([[0.5, x, 0.5, 0.25] for x in (0.125, 0.5, 0.875)]))
    outputs = [file.tensor(f"StatefulPartitionedCall:{number}") for number in (3, 2, 1, 0)]
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2, "use_regular_nms": False}
    options |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.5}
    options |= dict.fromkeys(("x_scale", "y_scale", "h_scale", "w_scale"), 1.0)
    file.add("TFLite_Detection_PostProcess", [offsets, scores, anchors], outputs, custom=options)
    # In the order that TensorFlow 2's converter gives them.
    return file.ends([pixels], [outputs[place] for place in (2, 0, 3, 1)])


def one_operator(name, size=4, **options):
    file = Tflite()
    x, y = (file.tensor(each, (1, size)) for each in "xy")
    file.add(name, [x], [y], **options)
    return file.ends([x], [y])


def interpret(path, *inputs):
    """LiteRT's own answers."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    for end, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(end["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(end["index"]) for end in interpreter.get_output_details()]


def value(name, shape, dtype="float32"):
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def write_onnx(path, nodes, inputs, outputs, constants=None, domains=(), **saving):
    weights = [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()]
    graph = onnx.helper.make_graph(nodes, "graph", inputs, outputs, weights)
    opsets = [onnx.helper.make_opsetid("", 17), *(onnx.helper.make_opsetid(domain, 1) for domain in domains)]
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), path, **saving)
    return path


def dense_onnx(path, weights=WEIGHTS, **saving):
    nodes = [onnx.helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)]
    ends = [value("x", ["n", 768], weights.dtype)], [value("y", ["n", 10], weights.dtype)]
    return write_onnx(path, nodes, *ends, {"w": weights}, **saving)
