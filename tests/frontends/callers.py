"""Plain callers of the daemon's listeners, and pictures to send."""

import base64
import http.client
import io
import json
import socket
from typing import NamedTuple

import grpc
import numpy as np
from PIL import Image

from agent.protos.example_pb2 import Example

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
PREDICT = "/v1/models/toolbox:predict"
INFER = "/v2/models/toolbox/infer"


def encoded(pixels, format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def plain(colour, height=8, width=8, format="PNG"):
    return encoded(np.full((height, width, 3), colour, np.uint8), format)


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


def example(**features):
    def feature(value):
        return {"bytes_list" if isinstance(value, bytes) else "float_list": {"value": [value]}}

    held = {name.replace("__", "/"): feature(value) for name, value in features.items()}
    return Example(features={"feature": held}).SerializeToString()


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)

    def error(self, status):
        assert (self.status, list(json.loads(self.body))) == (status, ["error"]), self.body
        return json.loads(self.body)["error"]


class Http:
    def __init__(self, address):
        self.address = address

    def connect(self):
        host, port = self.address.split(":")
        return socket.create_connection((host, int(port)), timeout=60)

    def get(self, path, **headers):
        return self._ask("GET", path, None, headers)

    def post(self, path, body, **headers):
        return self._ask("POST", path, json.dumps(body).encode() if isinstance(body, dict) else body, headers)

    def predict(self, signature, **body):
        return self.post(PREDICT, {"signature_name": signature} | body)

    def _ask(self, method, path, body, headers):
        connection = http.client.HTTPConnection(self.address, timeout=60)
        try:
            connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            connection.close()


class Grpc:
    def __init__(self, address):
        self.address = address
        self.channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])

    def call(self, method, request, compression=None):
        data = request if isinstance(request, bytes) else request.SerializeToString()
        return self.channel.unary_unary(method)(data, timeout=60, compression=compression)

    def refusal(self, method, request):
        """The status code's name, and the message."""
        try:
            self.call(method, request)
        except grpc.RpcError as error:
            return error.code().name, error.details()
        raise AssertionError("The call was answered.")
