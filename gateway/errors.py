"""Why a request is refused or cut short, in terms that each protocol can put in its own shape."""

import re
from http import HTTPStatus
from typing import Self

from msgspec import ValidationError

from greenroom.messages.requests import Failed

_STATUSES = {
    "invalid": HTTPStatus.BAD_REQUEST,
    "internal": HTTPStatus.INTERNAL_SERVER_ERROR,
    "unavailable": HTTPStatus.SERVICE_UNAVAILABLE,
    "timeout": HTTPStatus.GATEWAY_TIMEOUT,
}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = HTTPStatus.BAD_REQUEST,
        code: str | None = None,
        retry_after_s: int = 1,
    ) -> None:
        self.message = message.encode(errors="replace").decode()  # It may quote a path that isn't valid UTF-8.
        self.param = param
        self.status = status
        self.code = code
        self.retry_after_s = retry_after_s
        super().__init__(self.message)

    @classmethod
    def of(cls, failed: Failed) -> Self:
        return cls(failed.reason, failed.param, status=_STATUSES[failed.kind])

    @classmethod
    def invalid(cls, error: ValidationError) -> Self:
        field = re.search(r"at `\$\.(\w+)|required field `(\w+)`$", str(error))
        return cls(f"Invalid request: {error}", field and (field[1] or field[2]))

    @classmethod
    def unsupported(cls, what: str, param: str) -> Self:
        return cls(f"{what} is not supported.", param, code="unsupported_parameter")
