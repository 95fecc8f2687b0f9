"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`, as vLLM has them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from typing import Annotated

import msgspec
import structlog
from aiohttp import web
from msgspec import Meta

from greenroom.actors.runtime.adapters import table_of
from greenroom.actors.runtime.store import Store
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import read_json, validate
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.route import Route

log = structlog.get_logger()

_LOADS_AT_ONCE = 2


class UnloadAdapter(msgspec.Struct):
    lora_name: Annotated[str, Meta(min_length=1)]


class LoadAdapter(UnloadAdapter):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    load_inplace: bool = False
    model: str = ""  # The one to adapt, if several take adapters.


class AdapterRoutes:
    def __init__(self, reception: Reception, store: Store) -> None:
        self._reception = reception
        self._store = store
        self._threads = ThreadPoolExecutor(_LOADS_AT_ONCE, "adapters")

    def routes(self) -> list[Route]:
        post = partial(Route, "POST", media_types=["text/plain"])
        return [
            post("/v1/load_lora_adapter", self._load, "Load an adapter from --lora-folder", body=LoadAdapter),
            post("/v1/unload_lora_adapter", self._unload, "Unload an adapter", body=UnloadAdapter),
        ]

    async def _load(self, request: web.Request) -> web.Response:
        body = validate(await read_json(request), LoadAdapter)
        async with self._reception.desk(self._base(body.model)) as desk:
            models = list(self._reception.directory.listings)
            load = partial(desk.catalog.load, body.lora_name, body.lora_path, models, in_place=body.load_inplace)
            await asyncio.get_running_loop().run_in_executor(self._threads, load)
        log.info("adapter loaded", name=body.lora_name)
        return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def _unload(self, request: web.Request) -> web.Response:
        body = validate(await read_json(request), UnloadAdapter)
        await asyncio.to_thread(self._remove, body.lora_name, self._reception.directory.taking_adapters())
        log.info("adapter unloaded", name=body.lora_name)
        return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    def _base(self, asked: str) -> str:
        directory = self._reception.directory
        takers = directory.taking_adapters()
        if not asked and len(takers) == 1:
            return takers[0]
        if asked and directory.find(asked).name == asked and asked in takers:
            return asked
        raise ApiError(f"`model` must name the model to adapt, which is one of: {', '.join(takers)}.", "model")

    def _remove(self, name: str, models: list[str]) -> None:
        for model in models:
            with self._store.editing(table_of(model)) as table:
                if table.pop(name, None):
                    return
        raise ApiError(f"The adapter `{name[:200]}` cannot be found.", "lora_name", status=HTTPStatus.NOT_FOUND)
