"""The models that a request can name: the base model and its adapters. Every gateway reads the same table."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path

from greenroom.actors.runtime.adapters import TABLE, NoAdapter, OutOfBounds, check_name, open_adapter
from greenroom.actors.runtime.store import Label, Missing, Store, Table
from greenroom.gateway.errors import ApiError
from greenroom.messages.adapters import Adapter
from greenroom.messages.config import Options, Plan
from greenroom.models.errors import ModelError

_STATUSES = {NoAdapter: HTTPStatus.NOT_FOUND, OutOfBounds: HTTPStatus.FORBIDDEN}


class Catalog:
    def __init__(self, plan: Plan, options: Options, store: Store) -> None:
        self._plan = plan
        self._options = options
        self._store = store

    def adapters(self) -> Table:
        return self._store.table(TABLE)

    def find(self, model: str) -> Adapter | None:
        """None is the base model, which is also what a request that names no model gets."""
        if model in ("", self._plan.served_name):
            return None
        if label := self.adapters().get(model):
            return Adapter(model, label.digest)
        raise self.not_found(model)

    def not_found(self, model: str) -> ApiError:
        others = f", and adapters such as `{next(iter(adapters))}`" if (adapters := self.adapters()) else ""
        reason = f"The model `{model[:200]}` does not exist. This server has `{self._plan.served_name}`{others}."
        return ApiError(reason, "model", status=HTTPStatus.NOT_FOUND, code="model_not_found")

    @contextmanager
    def hold(self, adapter: Adapter | None) -> Iterator[None]:
        """Keeps its weights in the store, whatever becomes of its name."""
        with ExitStack() as stack:
            try:
                if adapter:
                    stack.enter_context(self._store.hold(adapter.digest))
            except Missing as error:
                reason = "The adapter was unloaded or replaced as the request arrived."
                raise ApiError(reason, "model", status=HTTPStatus.SERVICE_UNAVAILABLE) from error
            yield

    def load(self, name: str, path: str, *, in_place: bool) -> None:
        """This is slow. What is checked is the store's copy, since the original may be changing."""
        from greenroom.models.adapters.peft import check_adapter  # It needs numpy, which a gateway otherwise doesn't.

        root = self._allowed_folder()
        try:
            self._check_name(name, self.adapters(), in_place)
            with open_adapter(root / path, within=root) as files, self._store.put(files) as digest:
                check_adapter(self._store.contents / digest, self._plan.linears, Path(self._plan.folder))
                with self._store.editing(TABLE) as table:
                    self._check_name(name, table, in_place)
                    table[name] = Label(digest, path, int(time.time()))
        except ModelError as error:
            status = _STATUSES.get(type(error), HTTPStatus.BAD_REQUEST)
            raise ApiError(f"The adapter `{name[:200]}` can't be loaded: {error}.", status=status) from error
        except OSError as error:
            reason = f"The adapter `{name[:200]}` can't be stored: {error.strerror or error}."
            raise ApiError(reason, status=HTTPStatus.INSUFFICIENT_STORAGE) from error

    def unload(self, name: str) -> None:
        self._allowed_folder()
        with self._store.editing(TABLE) as table:
            if not table.pop(name, None):
                raise ApiError(f"The adapter `{name[:200]}` cannot be found.", "lora_name", status=HTTPStatus.NOT_FOUND)

    def _allowed_folder(self) -> Path:
        if self._options.lora_folder is None:
            reason = "Adapters can't be loaded or unloaded here: the server was started without --lora-folder."
            raise ApiError(reason, status=HTTPStatus.NOT_FOUND)
        return Path(self._options.lora_folder)

    def _check_name(self, name: str, table: Table, in_place: bool) -> None:
        check_name(name, table, self._options)
        if name in table and not in_place:  # Routers look for the first words, to tell that all is well.
            reason = f"The adapter `{name}` has already been loaded. `load_inplace: true` replaces it."
            raise ApiError(reason, "lora_name")
