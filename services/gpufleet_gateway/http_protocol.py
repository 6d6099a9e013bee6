"""Limits the size of a request's URL and headers, which uvicorn would otherwise buffer at any length."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gpufleet_gateway import failures
from gpufleet_rpc import request_ids

MAX_HEAD_BYTES = 64 * 2**10


class HttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, which here answers 431 to an oversized URL and headers."""

    # The bytes that may still arrive before the parser's next callback. This bounds trailers too.
    _bytes_left = MAX_HEAD_BYTES

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if not self._bytes_left:
                self._refuse()
                return
            piece, data = data[: self._bytes_left], data[self._bytes_left :]
            self._bytes_left -= len(piece)
            super().data_received(piece)

    def on_headers_complete(self) -> None:
        self._bytes_left = MAX_HEAD_BYTES
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_left = MAX_HEAD_BYTES
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_left = MAX_HEAD_BYTES
        super().on_message_complete()

    def _refuse(self) -> None:
        request_ids.adopt(None)
        reason = f"The URL and the headers are larger than the limit of {MAX_HEAD_BYTES >> 10} KiB."
        body = failures.body("INVALID_ARGUMENT", reason)
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\nconnection: close\r\n\r\n%b" % (len(body), body)
        )
        self.transport.close()
