"""Where other workers pull leased blocks. `GuardMiddleware` has checked their key."""

from typing import Annotated

from fastapi import FastAPI, Query
from starlette.responses import Response, StreamingResponse

from tokenmill.cluster.transfer import LEASES, frames
from tokenmill.engine.kv_transfer import KVTransfers
from tokenmill.errors import RequestError
from tokenmill.frontend.service import Service
from tokenmill.kv_cache.leases import Lease
from tokenmill.server.model_manager import ModelManager


def add_lease_routes(app: FastAPI, manager: ModelManager) -> None:
    def find(id: str) -> tuple[KVTransfers, Lease]:
        for service in manager.loaded().values():
            transfers = service.transfers if isinstance(service, Service) else None
            if transfers and (lease := transfers.leases.open.get(id)):
                return transfers, lease
        raise RequestError("there is no such lease; it may have expired", code="not_found")

    @app.get(LEASES + "{id}", include_in_schema=False)
    async def read(id: str, identity: str, first: Annotated[int, Query(ge=0)]) -> Response:
        transfers, lease = find(id)
        if identity != transfers.identity:
            message = "the workers differ in their version, weights, precision or kernels"
            raise RequestError(message, code="mismatch")
        return StreamingResponse(frames(identity, transfers.read(lease, first)))

    @app.delete(LEASES + "{id}", include_in_schema=False)
    async def release(id: str) -> Response:
        find(id)[1].released = True
        return Response()
