"""The picker as Ray Serve's request router. It runs in the caller's process, on its loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from ray.serve.request_router import RequestRouter

from tokenmill.cluster import wire
from tokenmill.router.picker import Picker, ReservationHolder, RoutingRequest, WorkerLoad


@dataclass(eq=False)
class RoutedCall(ReservationHolder):
    """The first argument of every call, since a request router sees nothing else of a request."""

    request: RoutingRequest
    router: "PickingRouter | None" = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # The replica has no use for it.


class PickingRouter(RequestRouter):  # type: ignore[misc]
    """Picks a replica by its reported load, and by its cache as estimated from its requests."""

    def initialize_state(self) -> None:
        self.picker, self._loads = Picker(), dict[Any, WorkerLoad]()

    def statuses(self) -> Mapping[Any, wire.Status]:
        decode = msgspec.msgpack.Decoder(wire.Status).decode
        each = {id: one.routing_stats.get("status") for id, one in self.curr_replicas.items()}
        return {id: decode(status) for id, status in each.items() if status}

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        replicas = {self._loads[one.replica_id]: one for one in candidate_replicas}
        call: RoutedCall = pending_request.args[0]
        call.release()  # Ray asks again if the replica does not take it.
        call.router, call.reservation = self, self.picker.pick(call.request, list(replicas))
        return [[replicas[call.reservation.load]]]

    def update_replicas(self, replicas: list[Any]) -> None:
        super().update_replicas(replicas)
        for id in self._loads.keys() - self.curr_replicas.keys():
            self.picker.cleared(self._loads.pop(id))
        for id in self.curr_replicas.keys() - self._loads.keys():
            self._loads[id] = self.picker.new_load()
        for id, status in self.statuses().items():
            self._loads[id].capacity = status.capacity
            if status.models:  # Or it would forget the request for which a model is loading.
                self._loads[id].set_cache(status.models.values())
