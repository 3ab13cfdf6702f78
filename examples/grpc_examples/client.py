"""Classifies image files with TensorFlow Serving's own client: client.py HOST:PORT MODEL FILE..."""

import sys
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc


def as_example(path):
    feature = tf.train.Feature(bytes_list=tf.train.BytesList(value=[Path(path).read_bytes()]))
    return tf.train.Example(features=tf.train.Features(feature={"image/encoded": feature})).SerializeToString()


def main(address, model, *paths):
    request = predict_pb2.PredictRequest(model_spec={"name": model, "signature_name": "predict_images"})
    request.inputs["inputs"].CopyFrom(tf.make_tensor_proto([as_example(path) for path in paths]))
    with grpc.insecure_channel(address) as channel:
        reply = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=30)
    shape = [dim.size for dim in reply.outputs["scores"].tensor_shape.dim]
    classes = np.reshape(reply.outputs["classes"].string_val, shape)
    scores = np.reshape(reply.outputs["scores"].float_val, shape)
    for path, labels, shares in zip(paths, classes, scores, strict=True):
        best = ", ".join(f"{label.decode()} {share:.3f}" for label, share in zip(labels, shares, strict=True))
        print(f"{path}: {best}")


if __name__ == "__main__":
    main(*sys.argv[1:])
