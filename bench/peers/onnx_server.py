"""onnx_server.py MODEL PORT: an exported model behind the fastest usual Python stack.

That is uvicorn with uvloop and httptools, and no framework. It takes the requests of `gradwell serve`.
"""

import hmac
import json
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import onnxruntime
import uvicorn

Message = dict[str, Any]
OUTPUTS = ["prediction", "probability"]


class App:
    def __init__(self, path: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.is_text = {each.name: each.type == "tensor(string)" for each in self.session.get_inputs()}
        self.bearer = f"Bearer {os.environ['GRADWELL_TOKEN']}".encode()

    def predict(self, rows: list[Message]) -> list[Message]:
        inputs = {
            name: np.array([str(row[name]) for row in rows], object)
            if is_text
            else np.array([row[name] for row in rows], np.float64)
            for name, is_text in self.is_text.items()
        }
        columns = [column.tolist() for column in self.session.run(OUTPUTS, inputs)]
        return [dict(zip(OUTPUTS, row)) for row in zip(*columns)]

    async def __call__(
        self, scope: Message, receive: Callable[[], Awaitable[Message]], send: Callable[[Message], Awaitable[None]]
    ) -> None:
        body, has_more = b"", True
        while has_more:
            message = await receive()
            body, has_more = body + message.get("body", b""), message.get("more_body", False)
        status, answer = 401, b""
        if hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self.bearer):
            status, answer = 200, json.dumps({"predictions": self.predict(json.loads(body)["instances"])}).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(answer))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": answer})


if __name__ == "__main__":
    app, port = App(sys.argv[1]), int(sys.argv[2])
    uvicorn.run(app, host="127.0.0.1", port=port, loop="uvloop", http="httptools", lifespan="off", log_level="error")
