"""`mhc serve`: OpenAI's API over HTTP. The model takes one request at a time.

Transformers' own server ignores fields that it lacks, and leaves stop strings in its replies.
"""

import asyncio
import gc
import json
import logging
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import fastapi
import uvicorn
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException

from modeling_mhc.inference import load_for_inference
from modeling_mhc.io.adapted import merge, merge_obstacle
from modeling_mhc.io.devices import Placement
from modeling_mhc.io.sources import ModelSource

from .admission import Admission, is_loopback, refusal
from .answers import Answer, Json
from .generation import Writer
from .protocol import Chat, Completion, Request

_logger = logging.getLogger("mhc_serving")


def serve(
    name: str, source: ModelSource, placement: Placement, dtype: str, host: str, port: int, use_mtp: bool = False
) -> None:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))  # Bind first, so that a busy port fails before the model is loaded.
        except OSError as error:
            raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
        model, tokenizer = load_for_inference(source, placement, dtype)
        if source.adapter and not merge_obstacle(model):
            model = merge(model, source.adapter)
        writer = Writer(model, tokenizer, use_mtp)
        _logger.info(f"Serving at http://{host}:{port}/v1. Requests name the model as {name!r}.")
        if not tokenizer.chat_template:
            _logger.info("The tokenizer has no chat template, so use /v1/completions and not /v1/chat/completions.")
        app = build_app(name, writer, loopback_name=host if is_loopback(listener.getsockname()[0]) else None)
        # Otherwise a request with many small lists would make the garbage collector scan all of torch's objects.
        gc.freeze()
        uvicorn.Server(uvicorn.Config(app)).run([listener])


def build_app(name: str, writer: Writer, loopback_name: str | None = None) -> fastapi.FastAPI:
    app, worker = fastapi.FastAPI(openapi_url=None), ThreadPoolExecutor(1)
    app.add_middleware(Admission, loopback_name=loopback_name)
    description = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "user"}

    async def respond(request: Request, connection: fastapi.Request) -> Response:
        if request.model != name:
            return refusal(404, f"This server has the model {name!r}, and not {request.model!r}.", "model")
        try:
            answer = await asyncio.to_thread(Answer, request, writer)
        except (ValueError, TypeError) as error:  # The tokenizer raises TypeError for an unpaired surrogate.
            return refusal(400, str(error))
        if request.stream:
            return StreamingResponse(_events(answer, worker), media_type="text/event-stream")
        whole = asyncio.wrap_future(worker.submit(answer.write, id))
        while not (await asyncio.wait([whole], timeout=1))[0]:
            answer.is_cancelled = await connection.is_disconnected()
        return JSONResponse(whole.result())

    @app.post("/v1/completions")
    async def complete(request: Completion, connection: fastapi.Request) -> Response:
        return await respond(request, connection)

    @app.post("/v1/chat/completions")
    async def chat(request: Chat, connection: fastapi.Request) -> Response:
        return await respond(request, connection)

    app.get("/v1/models")(lambda: {"object": "list", "data": [description]})
    app.get("/health")(lambda: {"status": "ok"})
    app.exception_handler(RequestValidationError)(_refuse_fields)
    app.exception_handler(HTTPException)(_refuse_address)
    app.exception_handler(Exception)(lambda _, error: JSONResponse(_failure(error), 500))
    return app


async def _events(answer: Answer, worker: ThreadPoolExecutor) -> AsyncIterator[str]:
    chunks: asyncio.Queue[Json | None] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def send(chunk: Json | None) -> None:
        loop.call_soon_threadsafe(chunks.put_nowait, chunk)

    whole = worker.submit(answer.write, send)
    whole.add_done_callback(lambda _: send(None))
    try:
        while (chunk := await chunks.get()) is not None:
            yield f"data: {json.dumps(chunk)}\n\n"
        yield f"data: {json.dumps(_failure(cause))}\n\n" if (cause := whole.exception()) else "data: [DONE]\n\n"
    finally:
        answer.is_cancelled = True  # This stops generation if the client has disconnected.


def _refuse_fields(connection: fastapi.Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"][1:])) or "The body"
    cause = "this server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
    return refusal(400, f"{field}: {cause.removeprefix('Value error, ')}.", field.partition(".")[0])


def _refuse_address(connection: fastapi.Request, error: HTTPException) -> Response:
    served = "POST /v1/completions, POST /v1/chat/completions and GET /v1/models"
    return refusal(error.status_code, f"{error.detail}. This server has {served}.")


def _failure(error: BaseException) -> Json:
    """Reports a failure. The cause goes only to the log, since it may reveal details of this machine."""
    _logger.error(f"A request failed: {error!r}")
    return {"error": {"message": f"The model failed ({type(error).__name__}).", "type": "server_error"}}
