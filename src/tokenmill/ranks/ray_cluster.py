"""Joins a Ray cluster, for ranks or for replicas."""

import logging
import re

import grpc
import ray

from tokenmill.errors import SetupError

_ANSWER_SECONDS = 5


def connect(address: str) -> None:
    """Joins a cluster. Ray itself would try for many minutes."""
    if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", address):
        raise SetupError("--ray-address must be the head node's HOST:PORT")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", _ANSWER_SECONDS)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAUTHENTICATED:
                raise SetupError(
                    f"no Ray cluster answers at {address}; check --ray-address"
                ) from None
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise SetupError(f"cannot join the Ray cluster at {address}: {cause}") from None
