"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`, as vLLM has them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

import msgspec
import structlog
from aiohttp import web
from msgspec import Meta

from greenroom.gateway.catalog import Catalog
from greenroom.gateway.http.bodies import read_json, validate

log = structlog.get_logger()

_LOADS_AT_ONCE = 2


class UnloadAdapter(msgspec.Struct):
    lora_name: Annotated[str, Meta(min_length=1)]


class LoadAdapter(UnloadAdapter):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    load_inplace: bool = False


class AdapterRoutes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._threads = ThreadPoolExecutor(_LOADS_AT_ONCE, "adapters")

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/load_lora_adapter", self._load), web.post("/v1/unload_lora_adapter", self._unload)]

    async def _load(self, request: web.Request) -> web.Response:
        body = validate(await read_json(request), LoadAdapter)
        load = partial(self._catalog.load, body.lora_name, body.lora_path, in_place=body.load_inplace)
        await asyncio.get_running_loop().run_in_executor(self._threads, load)
        log.info("adapter loaded", name=body.lora_name)
        return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def _unload(self, request: web.Request) -> web.Response:
        body = validate(await read_json(request), UnloadAdapter)
        await asyncio.to_thread(self._catalog.unload, body.lora_name)
        log.info("adapter unloaded", name=body.lora_name)
        return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
