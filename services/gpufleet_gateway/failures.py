"""Converts errors to HTTP responses with a JSON body."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from gpufleet_gateway.encoding import dump
from gpufleet_rpc import request_ids
from gpufleet_rpc.errors import GpufleetError, TooManyRequestsError

HTTP_STATUS = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "OUT_OF_RANGE": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "UNKNOWN": 500,
    "DATA_LOSS": 500,
    "INTERNAL": 500,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_ROUTING_FAILURES = {
    404: ("NOT_FOUND", "There is no such route. /openapi.json lists them, and /v1/instances is the fleet."),
    405: ("UNIMPLEMENTED", "This route does not take that method. /openapi.json lists what it takes."),
}


def body(code: str, message: str) -> bytes:
    return dump({"code": code, "message": message, "request_id": request_ids.current.get()})


def response(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code, message = _ROUTING_FAILURES.get(error.status_code, ("INVALID_ARGUMENT", error.detail))
        return Response(body(code, message), error.status_code, error.headers, "application/json")
    if not isinstance(error, GpufleetError):
        error = GpufleetError("The gateway failed. Its log has the cause.")
    headers = {"WWW-Authenticate": "Bearer"} if error.code == "UNAUTHENTICATED" else {}
    if isinstance(error, TooManyRequestsError):
        headers["Retry-After"] = str(error.retry_after_seconds)
    return Response(body(error.code, str(error)), HTTP_STATUS[error.code], headers, "application/json")


async def handle(_request: Request, error: Exception) -> Response:
    return response(error)
