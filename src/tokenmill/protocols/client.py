"""A small client for any OpenAI-compatible server, used by the commands that take `--url`."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, BinaryIO

import httpx2
import msgspec

from tokenmill.errors import RequestError, SetupError


class Client:
    """Streams replies from one server."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.key = next(iter(os.environ.get("TOKENMILL_API_KEY", "").split()), None)
        self._http = httpx2.AsyncClient(
            timeout=httpx2.Timeout(None, connect=10),
            limits=httpx2.Limits(max_keepalive_connections=0),
            trust_env=False,
            verify=httpx2.create_ssl_context(),  # It still heeds SSL_CERT_FILE.
            headers={"authorization": f"Bearer {self.key}"} if self.key else {},
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def models(self) -> list[dict[str, Any]]:
        """The entries of /v1/models that have an `id`."""
        match await self._json("GET", "/v1/models"):
            case {"data": list(entries)}:
                return [one for one in entries if isinstance(one, dict) and "id" in one]
        raise SetupError(f"{self.url} lists no model; check the URL")

    async def model(self) -> str:
        """The name of the server's first model."""
        if not (entries := await self.models()):
            raise SetupError(f"{self.url} lists no model; check the URL")
        return str(entries[0]["id"])

    async def running(self) -> list[dict[str, Any]]:
        """The entries of Ollama's /api/ps."""
        match await self._json("GET", "/api/ps"):
            case {"models": list(entries)}:
                return entries
        raise SetupError(f"{self.url} does not list its running models; check the URL")

    async def context(self, model: str) -> int:
        """The model's context length. Asking for it loads the model."""
        match await self._json("POST", "/tokenize", {"model": model, "prompt": "Hi"}):
            case {"max_model_len": int(tokens)}:
                return tokens
        raise SetupError(f"{self.url} does not give the context length of {model}")

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with self._request("POST", path, json=body) as response:
            async for data in event_data(response):
                if data != "[DONE]":
                    chunk = msgspec.json.decode(data)
                    if "error" in chunk:
                        raise RequestError(f"{self.url} failed: {chunk['error']}")
                    yield chunk

    async def upload(self, path: str, file: BinaryIO, fields: dict[str, Any]) -> str:
        """Posts a form, and gives the reply's text."""
        async with self._request("POST", path, files={"file": file}, data=fields) as response:
            return (await response.aread()).decode(errors="replace")

    async def _json(self, method: str, path: str, body: Any = None) -> Any:
        """None if the reply is not JSON."""
        async with self._request(method, path, json=body) as response:
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(await response.aread())

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str, **body: Any) -> AsyncIterator[httpx2.Response]:
        try:
            async with self._http.stream(method, self.url + path, **body) as response:
                if response.is_error:
                    text = " ".join((await response.aread()).decode(errors="replace").split())
                    raise RequestError(
                        f"{response.url} gave {response.status_code}: {text[:400]}",
                        code="invalid_api_key" if response.status_code == 401 else None,
                    )
                yield response
        except (httpx2.TransportError, httpx2.InvalidURL) as error:
            raise SetupError(
                f"cannot talk to {self.url} ({error!r}); check the URL and the server"
            ) from error


async def event_data(response: httpx2.Response) -> AsyncIterator[str]:
    """`aiter_lines` would also cut at U+0085 and U+2028, which JSON leaves as they are."""
    rest = ""
    async for text in response.aiter_text():
        *lines, rest = (rest + text).split("\n")
        for line in lines:
            if line.startswith("data:"):
                yield line[5:].strip()


def first_model(url: str) -> str:
    async def ask() -> str:
        async with contextlib.aclosing(Client(url)) as client:
            return await client.model()

    return asyncio.run(ask())


def running_models(url: str) -> list[dict[str, Any]]:
    async def ask() -> list[dict[str, Any]]:
        async with contextlib.aclosing(Client(url)) as client:
            return await client.running()

    return asyncio.run(ask())
