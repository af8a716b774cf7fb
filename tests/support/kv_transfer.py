"""Hands a request over from one engine in this process to another."""

import contextlib
import http.server
import threading
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

from support import ids, wait_for
from tokenmill import RequestOutputKind, SamplingParams
from tokenmill.cluster.transfer import Peer, frames
from tokenmill.sampling.sampling_state import Progress
from tokenmill.text.prompt import Prompt

HAND_OVER = {"extra_args": {"kv_transfer_params": {"do_remote_decode": True}}}
PARAMS = {"seed": 1, "max_tokens": 12, "ignore_eos": True, "logprobs": 2}
PROMPT = ids(300)  # 18 whole blocks.


def stats(llm):
    return llm._service.engine.stats()


@contextlib.contextmanager
def lent(llm, prefilled, spoil=lambda frames: frames):
    """The lease as a source. Its frames pass through `spoil`."""
    transfers, params = llm._service.transfers, prefilled.kv_transfer_params
    lease = transfers.leases.open[params["lease_id"]]

    class Routes(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            [first] = parse_qs(urlsplit(self.path).query)["first"]
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            with contextlib.suppress(ConnectionError):
                runs = transfers.read(lease, int(first))
                self.wfile.writelines(spoil(frames(transfers.identity, runs)))

        def do_DELETE(self):
            lease.released = True
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Routes) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            yield Peer(url, lease.id, len(params["block_ids"]), "secret")
            wait_for(lambda: lease.id not in transfers.leases.open)
        finally:
            server.shutdown()


def going_on(llm, prefilled, source, prompt=PROMPT):
    params = SamplingParams(**PARAMS, output_kind=RequestOutputKind.FINAL_ONLY)
    reply = llm._service.prepare(Prompt(prompt), params)
    resume_from = {0: Progress(prefilled.outputs[0].token_ids.copy())}
    reply.request = replace(reply.request, resume_from=resume_from, remote_blocks=source)
    return reply


def go_on(llm, prefilled, source):
    [(_, rest)] = llm._service.stream([going_on(llm, prefilled, source)])
    return prefilled.outputs[0].logprobs + rest.outputs[0].logprobs, rest.num_cached_tokens
