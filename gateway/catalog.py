"""What a request to one cast can name: its model and that one's adapters. Every gateway reads the same table."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path

from greenroom.actors.runtime.adapters import NoAdapter, OutOfBounds, check_name, open_adapter, table_of
from greenroom.actors.runtime.store import Label, Missing, Store, Table
from greenroom.gateway.errors import ApiError
from greenroom.messages.adapters import Adapter
from greenroom.messages.config import Options
from greenroom.messages.plan import Plan
from greenroom.models.errors import ModelError

_MOST_NAMED = 8
_STATUSES = {NoAdapter: HTTPStatus.NOT_FOUND, OutOfBounds: HTTPStatus.FORBIDDEN}


class Catalog:
    def __init__(self, plan: Plan, options: Options, store: Store) -> None:
        self._plan = plan
        self._options = options
        self._store = store
        self._table = table_of(plan.served_name)

    def adapters(self) -> Table:
        return self._store.table(self._table)

    def find(self, model: str) -> Adapter | None:
        """None is the base model, which is also what a request that names no model gets."""
        if model in ("", self._plan.served_name):
            return None
        if label := self.adapters().get(model):
            return Adapter(model, label.digest)
        raise not_found(model, [self._plan.served_name], list(self.adapters()))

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

    def load(self, name: str, path: str, models: Collection[str], *, in_place: bool) -> None:
        """This is slow. What is checked is the store's copy, since the original may be changing."""
        from greenroom.models.adapters.peft import check_adapter  # It needs numpy, which a gateway otherwise doesn't.

        assert self._options.lora_folder
        root = Path(self._options.lora_folder)
        try:
            self._check_name(name, self.adapters(), models, in_place)
            with open_adapter(root / path, within=root) as files, self._store.put(files) as digest:
                check_adapter(self._store.contents / digest, self._plan.linears, Path(self._plan.folder))
                with self._store.editing(self._table) as table:
                    self._check_name(name, table, models, in_place)
                    table[name] = Label(digest, path, int(time.time()))
        except ModelError as error:
            status = _STATUSES.get(type(error), HTTPStatus.BAD_REQUEST)
            raise ApiError(f"The adapter `{name[:200]}` can't be loaded: {error}.", status=status) from error
        except OSError as error:
            reason = f"The adapter `{name[:200]}` can't be stored: {error.strerror or error}."
            raise ApiError(reason, status=HTTPStatus.INSUFFICIENT_STORAGE) from error

    def _check_name(self, name: str, table: Table, models: Collection[str], in_place: bool) -> None:
        check_name(name, table, self._options, models, self._store)
        if name in table and not in_place:  # Routers look for the first words, to tell that all is well.
            reason = f"The adapter `{name}` has already been loaded. `load_inplace: true` replaces it."
            raise ApiError(reason, "lora_name")


def not_found(name: str, models: Sequence[str], adapters: Sequence[str]) -> ApiError:
    listed = ", ".join(f"`{model}`" for model in models[:_MOST_NAMED]) + " and more" * (len(models) > _MOST_NAMED)
    others = f", and adapters such as `{adapters[0]}`" if adapters else ""
    reason = f"The model `{name[:200]}` does not exist. This server has {listed}{others}."
    return ApiError(reason, "model", status=HTTPStatus.NOT_FOUND, code="model_not_found")
