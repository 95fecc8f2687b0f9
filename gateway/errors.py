"""Why a request is refused or cut short, in terms that each protocol can put in its own shape."""

from http import HTTPStatus
from typing import Self

from greenroom.messages.requests import Failed

_STATUSES = {
    "invalid": HTTPStatus.BAD_REQUEST,
    "internal": HTTPStatus.INTERNAL_SERVER_ERROR,
    "unavailable": HTTPStatus.SERVICE_UNAVAILABLE,
}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = HTTPStatus.BAD_REQUEST, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code

    @classmethod
    def of(cls, failed: Failed) -> Self:
        return cls(failed.reason, failed.param, status=_STATUSES[failed.kind])
