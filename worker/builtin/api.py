"""The built-in engine's OpenAI server. Routers forward to it as they do to vLLM's."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from kvstore import http
from kvstore.http import ApiError
from worker.builtin.adapters import Adapter, Adapters
from worker.builtin.engine import Engine, EngineError
from worker.builtin.requests import (
    MAX_CHOICES,
    AdapterRequest,
    ChatRequest,
    CompletionRequest,
    Request,
    Unsupported,
    refuse_unsupported,
)
from worker.builtin.responses import ChatFormat, CompletionFormat, Delta, Usage
from worker.builtin.text import Codec, TextStream

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Request)


class Api:
    def __init__(
        self,
        engine: Engine,
        codec: Codec,
        adapters: Adapters,
        model: str,
        max_length: int,
        secret: str,
    ) -> None:
        self._engine, self._codec, self._adapters = engine, codec, adapters
        self._model, self._max_length, self._secret = model, max_length, secret
        self.app = http.application()
        self.app.router.add_get("/health", self._health)
        self.app.router.add_post("/v1/completions", self._completion)
        self.app.router.add_post("/v1/chat/completions", self._chat)
        self.app.router.add_post("/v1/load_lora_adapter", self._load_adapter)
        self.app.router.add_post("/v1/unload_lora_adapter", self._unload_adapter)

    async def _health(self, call: web.Request) -> web.Response:
        return web.Response()

    async def _completion(self, call: web.Request) -> web.StreamResponse:
        request = await self._parse(call, CompletionRequest)
        _limit_choices(len(request.prompts()) * (request.n or 1))
        prompts = await asyncio.to_thread(self._codec.completion_prompts, request)
        return await self._answer(call, request, prompts, CompletionFormat)

    async def _chat(self, call: web.Request) -> web.StreamResponse:
        request = await self._parse(call, ChatRequest)
        _limit_choices(request.n or 1)
        prompt = await asyncio.to_thread(self._codec.chat_prompt, request)
        return await self._answer(call, request, [prompt], ChatFormat)

    async def _load_adapter(self, call: web.Request) -> web.Response:
        request = http.decode(await self._read(call), AdapterRequest)
        await self._adapters.load(request.lora_name, Path(request.lora_path))
        return web.Response()

    async def _unload_adapter(self, call: web.Request) -> web.Response:
        self._adapters.unload(http.decode(await self._read(call), AdapterRequest).lora_name)
        return web.Response()

    async def _read(self, call: web.Request) -> bytes:
        http.require_key(call, self._secret, "KVMESH_CLUSTER_SECRET")
        return await call.read()

    async def _parse(self, call: web.Request, kind: type[R]) -> R:
        body = await self._read(call)
        request = http.decode(body, kind)
        if request.model != self._model and request.model not in self._adapters:
            raise http.unknown_model(request.model, [self._model])
        refuse_unsupported(http.decode(body, Unsupported))
        self._codec.check_ids(list(request.logit_bias or ()), "logit_bias")
        return request

    async def _answer(
        self,
        call: web.Request,
        request: Request,
        prompts: list[list[int]],
        format_kind: type[CompletionFormat],
    ) -> web.StreamResponse:
        request.sampling(max(map(len, prompts)), self._max_length, 0)  # Refuse before answering.
        request_id = call.headers.get("x-request-id") or uuid.uuid4().hex
        format, usage = format_kind(request_id, request, self._codec), Usage()
        adapter = None if request.model == self._model else await self._adapters.get(request.model)
        deltas = self._deltas(request_id, request, prompts, adapter, usage)
        async with contextlib.aclosing(deltas):
            if not request.stream:
                choices = [Delta(index) for index in range(len(prompts) * (request.n or 1))]
                async for delta in deltas:
                    choices[delta.index].extend(delta)
                return http.json_response(format.body(choices, usage))
            response = web.StreamResponse(headers={"Content-Type": http.EVENT_STREAM})
            with contextlib.suppress(ConnectionError):
                await response.prepare(call)
                try:
                    async for delta in deltas:
                        await response.write(http.event(format.body([delta])))
                    if request.stream_options and request.stream_options.include_usage:
                        await response.write(http.event(format.body([], usage)))
                except ApiError as error:
                    await response.write(http.event(error.body))
                await response.write_eof(b"data: [DONE]\n\n")
            return response

    async def _deltas(
        self,
        request_id: str,
        request: Request,
        prompts: list[list[int]],
        adapter: Adapter | None,
        usage: Usage,
    ) -> AsyncGenerator[Delta]:
        """Every choice's deltas, in the order that they are made."""
        ready: asyncio.Queue[Delta | EngineError] = asyncio.Queue()
        n, salt = request.n or 1, request.cache_salt or ""

        async def choose(index: int) -> None:
            prompt = prompts[index // n]
            sampling = request.sampling(len(prompt), self._max_length, index % n)
            name = f"{request_id}-{index}" if index else request_id
            text, length = TextStream(self._codec, prompt, request.stops()), 0
            try:
                async with self._engine.generate(
                    name, prompt, sampling, salt, request.model, adapter, repeat=index % n > 0
                ) as outputs:
                    async for token, reason, cached in outputs:
                        piece = text.add(None if reason == "stop" else token.id, bool(reason))
                        reason = "stop" if text.stopped else reason
                        usage.completion_tokens += 1
                        if reason and index % n == 0:
                            usage.prompt_tokens += len(prompt)
                            usage.cached_tokens += cached
                        ready.put_nowait(Delta(index, piece, [token], [length], reason))
                        length += len(piece)
                        if reason:
                            break
            except EngineError as error:
                ready.put_nowait(error)
            except Exception:  # Or the client would wait for ever.
                log.exception("A choice failed")
                ready.put_nowait(EngineError("The answer could not be made."))

        tasks = [asyncio.create_task(choose(index)) for index in range(len(prompts) * n)]
        try:
            unfinished = len(tasks)
            while unfinished:
                if isinstance(delta := await ready.get(), EngineError):
                    raise ApiError(500, str(delta))
                unfinished -= delta.finish_reason is not None
                yield delta
        finally:
            for task in tasks:
                task.cancel()


def _limit_choices(count: int) -> None:
    if count > MAX_CHOICES:
        raise ApiError(400, f"Prompts times `n` is {count}; the limit is {MAX_CHOICES}.", param="n")
