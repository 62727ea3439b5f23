"""Unary gRPC with the interface of http_transport. A message is: request id, newline, body."""

import concurrent.futures
import contextlib
import json

import grpc

from fleet import HOST, TIMEOUT_SECONDS
from http_transport import ABANDON_AFTER_SECONDS

# A request with an id such as "fail-NOT_FOUND" gets that status from the last layer.
FAILURE_PREFIX = "fail-"
SERVICE_ERROR_DETAILS = "error details from the service"


class Client:
    """One connection, kept alive. Errors are grpc.RpcError.

    `reconnect` enables gRPC's default transparent retry, which moves a call that the server has
    not started to a new connection after GOAWAY.
    """

    def __init__(self, port, reconnect=False):
        self._channel = grpc.insecure_channel(f"ipv4:{HOST}:{port}", options=[
            ("grpc.enable_retries", int(reconnect)),
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),  # Gives each client its own connection.
        ])
        self._method = self._channel.unary_unary("/test.Layer/Ask")

    def call(self, request_id, body=b"", metadata=None):
        message = request_id.encode() + b"\n" + body
        return json.loads(self._method(message, timeout=TIMEOUT_SECONDS, metadata=metadata))

    def abandon(self, request_id, body):
        """Sends a call whose deadline cancels it before its response."""
        grpc.channel_ready_future(self._channel).result(TIMEOUT_SECONDS)
        with contextlib.suppress(grpc.RpcError):
            self._method(request_id.encode() + b"\n" + body, timeout=ABANDON_AFTER_SECONDS)
        self.close()

    def close(self):
        self._channel.close()


def serve(port, handler):
    def handle_call(message, context):
        header, _, body = message.partition(b"\n")
        request_id = header.decode()
        try:
            reply = handler(request_id, body)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        if request_id.startswith(FAILURE_PREFIX):
            context.abort(grpc.StatusCode[request_id.removeprefix(FAILURE_PREFIX)],
                          SERVICE_ERROR_DETAILS)
        return json.dumps(reply).encode()

    methods = {"Ask": grpc.unary_unary_rpc_method_handler(handle_call)}
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(16),
                         [grpc.method_handlers_generic_handler("test.Layer", methods)])
    server.add_insecure_port(f"{HOST}:{port}")
    server.start()
    return server
