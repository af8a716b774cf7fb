"""The web page at /. Its files need no key; the routes that it calls do."""

from importlib.resources import files

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.responses import Response

PAGE_PATHS = "/", "/page/{name}"

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# Should a reply ever become markup, it could still run nothing and reach no other host.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; media-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "cache-control": "no-cache",  # Or an upgrade could mix old modules with new.
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
}


def add_page_routes(app: FastAPI) -> None:
    contents = {
        file.name: (file.read_bytes(), kind)
        for file in (files("tokenmill.server") / "page").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }

    @app.get("/page/{name}", include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        body, kind = contents[name]
        return Response(body, headers=_HEADERS, media_type=kind)

    @app.head("/", include_in_schema=False)  # Ollama's command asks so whether a server is there.
    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return await page_file("index.html")
