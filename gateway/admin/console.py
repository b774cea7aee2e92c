"""Serves the console's files. They hold no data; the page gets that from the API, with the token."""

from importlib import resources

from aiohttp import web

from gateway.admin.api import SWITCHED_OFF
from gateway.admin.status import Status

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types with no policy: the browser itself refuses any attempt to turn text into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class Console:
    def __init__(self, status: Status) -> None:
        self._status = status
        files = (resources.files("gateway.admin") / "static").iterdir()
        self._files = {file.name: file.read_bytes() for file in files if file.name.rpartition(".")[2] in _TYPES}

    def mount(self, app: web.Application) -> None:
        app.router.add_get("/", self._redirect)
        app.router.add_get("/console", self._file)
        app.router.add_get("/console/", self._redirect)
        app.router.add_get("/console/{name}", self._file)

    async def _redirect(self, request: web.Request) -> web.Response:
        """Addresses are relative here and in the page, so that a proxy may add a prefix."""
        raise web.HTTPFound("console" if request.path == "/" else "../console")

    async def _file(self, request: web.Request) -> web.Response:
        if not self._status.config.admin.token:
            return web.Response(status=404, text=f"idemgw: {SWITCHED_OFF}\n")
        name = request.match_info.get("name", "index.html")
        if name not in self._files:
            raise web.HTTPNotFound
        media_type = _TYPES[name.rpartition(".")[2]]
        return web.Response(body=self._files[name], content_type=media_type, charset="utf-8", headers=_HEADERS)
