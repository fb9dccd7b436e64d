"""HTTP calls to gradwell on loopback, past any proxy."""

import json
import urllib.request

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call(url: str, token: str = "", body: object = None) -> bytes:
    """Empty if the server is not ready, or has ended."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {token}"} if token else {})
    try:
        with DIRECT.open(request, timeout=10) as answer:
            return bytes(answer.read())
    except OSError:
        return b""
