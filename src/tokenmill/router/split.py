"""When one worker computes a prompt and another the reply."""

from tokenmill.router.picker import Picker, Reservation, RoutingRequest, WorkerLoad
from tokenmill.router.worker import Worker

# A conversation that grew on its decoder is unknown to every prefiller. One takes it only if that
# does no more than double the work.
_MOST_WORK = 2


def decoders(workers: list[Worker]) -> list[Worker]:
    """A prefiller writes whole replies only if no other can."""
    return [one for one in workers if one.role != "prefill"] or workers


def prefillers(model: str, decoder: Worker, workers: list[Worker]) -> list[Worker]:
    """Those whose blocks this decoder should take. One that has not loaded the model may fit."""

    def fits(worker: Worker) -> bool:
        ours, theirs = decoder.models.get(model), worker.models.get(model)
        same = not (ours and theirs) or ours.numerics == theirs.numerics
        return same and worker.transfers and decoder.transfers

    for role in {"prefill": (), "both": ["prefill"], "decode": ["prefill", "both"]}[decoder.role]:
        if found := [one for one in workers if one.role == role and fits(one)]:
            return found
    return []


def weigh(
    picker: Picker, request: RoutingRequest, whole: Reservation, loads: list[WorkerLoad]
) -> tuple[Reservation, bool]:
    """Keeps the decoder's ticket for the `whole` request, or trades it for a prefiller's.

    The decoder is then picked anew. A ticket kept meanwhile would promise blocks that it lacks.
    """
    if not (loads := [load for load in loads if load.requests < load.capacity]):
        return whole, False
    first = picker.pick(request, loads)
    pays = first.uncached <= _MOST_WORK * whole.uncached
    picker.finished(whole if pays else first)
    return first if pays else whole, pays
