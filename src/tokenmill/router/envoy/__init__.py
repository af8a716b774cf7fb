"""`tokenmill pick`: an endpoint picker, as the Gateway API Inference Extension defines one."""

from tokenmill.errors import SetupError

try:
    import envoy.service.ext_proc.v3  # noqa: F401
    import grpc  # noqa: F401
    import grpc_health  # noqa: F401
except ImportError as error:
    raise SetupError(
        "pick needs grpcio, grpcio-health-checking and xds-protos; "
        "install the extra: pip install '.[cluster]'"
    ) from error
