"""When one worker computes a prompt and another the reply."""

from tokenmill.router.picker import Reservation
from tokenmill.router.worker import Worker

# A conversation that grew on its decoder is unknown to every prefiller. One takes it only if that
# does no more than double the work.
_MOST_WORK = 2
# By a decoder's role: the roles that may prefill for it, the best first.
_PREFILLER_ROLES = {"prefill": [], "both": ["prefill"], "decode": ["prefill", "both"]}


def decoders(workers: list[Worker]) -> list[Worker]:
    """A prefiller writes whole replies only if no other can."""
    return [one for one in workers if one.role != "prefill"] or workers


def prefillers(model: str, decoder: Worker, workers: list[Worker]) -> list[Worker]:
    """Those whose blocks this decoder should take. One that has not loaded the model may fit."""

    def fits(worker: Worker) -> bool:
        ours, theirs = decoder.models.get(model), worker.models.get(model)
        same = not (ours and theirs) or ours.numerics == theirs.numerics
        return same and worker.transfers and decoder.transfers

    for role in _PREFILLER_ROLES[decoder.role]:
        if found := [one for one in workers if one.role == role and fits(one)]:
            return found
    return []


def reserve_prefiller(whole: Reservation, workers: list[Worker]) -> Reservation | None:
    """Trades a decoder's reservation for the `whole` request for a prefiller's, if that pays.

    The decoder is picked anew later. A reservation kept meanwhile would promise blocks it lacks.
    """
    if not (loads := [one.load for one in workers if one.load.requests < one.load.capacity]):
        return None
    prefill = whole.picker.pick(whole.request, loads)
    if prefill.uncached > _MOST_WORK * whole.uncached:
        prefill.release()
        return None
    whole.release()
    return prefill
