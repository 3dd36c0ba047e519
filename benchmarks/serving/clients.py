"""Minimal HTTP/1.1 and gRPC clients with one call in flight. grpcio's client costs as much CPU time as a server."""

import asyncio
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable

_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 4, 5
_DEFAULT_WINDOW_BYTES = 65_535
_RECEIVE_WINDOW_BYTES = 1 << 30
_FRAME_HEADER = struct.Struct(">IBI")  # length and type, flags, stream
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class Client(asyncio.Protocol, ABC):
    """One connection that posts to `path`. Each call ends in `on_response(body)` or in `on_error(message)`."""

    def __init__(self, path: str, on_response: Callable[[bytes], None], on_error: Callable[[str], None]) -> None:
        self._path = path.encode()
        self._on_response = on_response
        self._on_error = on_error
        self._buffer = bytearray()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._on_error(f"The server closed the connection: {error}")

    @staticmethod
    @abstractmethod
    def encode_request(path: str, body: bytes) -> bytes:
        """Returns the argument of `send_request`, which is the same for every connection."""

    @abstractmethod
    def send_request(self, request: bytes) -> None:
        """Starts a call."""


class HttpClient(Client):
    @staticmethod
    def encode_request(path: str, body: bytes) -> bytes:
        headers = f"host: localhost\r\ncontent-type: application/octet-stream\r\ncontent-length: {len(body)}"
        return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body

    def send_request(self, request: bytes) -> None:
        self._transport.write(request)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        header_end = buffer.find(b"\r\n\r\n")
        if header_end < 0:
            return
        length = _CONTENT_LENGTH.search(buffer, 0, header_end)
        if not length or not buffer.startswith(b"HTTP/1.1 200"):
            self._on_error(f"Expected status 200 and a content-length, got {bytes(buffer[:500])!r}")
        elif len(buffer) >= header_end + 4 + int(length[1]):
            self._buffer = bytearray()
            self._on_response(bytes(buffer[header_end + 4 :]))


class GrpcClient(Client):
    """Unary calls over HTTP/2 with flow control. A call that ends without a message has failed."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._stream_id = -1
        self._connection_window = self._initial_window = self._stream_window = _DEFAULT_WINDOW_BYTES
        self._max_frame_size = 1 << 14
        self._unsent = memoryview(b"")
        self._chunks: list[bytearray] = []
        self._received_bytes = 0
        self._headers = _encode_headers(self._path)
        settings = struct.pack(">HIHI", _INITIAL_WINDOW_SIZE, _RECEIVE_WINDOW_BYTES, _MAX_FRAME_SIZE, 1 << 22)
        transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _encode_frame(_SETTINGS, 0, 0, settings))
        self._extend_receive_window(_RECEIVE_WINDOW_BYTES)

    @staticmethod
    def encode_request(path: str, body: bytes) -> bytes:
        return struct.pack(">BI", 0, len(body)) + body

    def send_request(self, request: bytes) -> None:
        self._stream_id += 2
        self._stream_window = self._initial_window
        self._unsent = memoryview(request)
        self._send_data([_encode_frame(_HEADERS, _END_HEADERS, self._stream_id, self._headers)])
        self._headers = b"\x83\x86\xc1\xc0\xbf\xbe"  # the same fields, by their indices in the HPACK tables

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        start = 0
        while len(buffer) - start >= _FRAME_HEADER.size:
            length_and_type, flags, stream_id = _FRAME_HEADER.unpack_from(buffer, start)
            end = start + _FRAME_HEADER.size + (length_and_type >> 8)
            if end > len(buffer):
                break
            self._handle_frame(length_and_type & 0xFF, flags, stream_id, buffer[start + _FRAME_HEADER.size : end])
            start = end
        del buffer[:start]
        if self._unsent:
            self._send_data([])

    def _send_data(self, parts: list[bytes | memoryview]) -> None:
        while (size := min(len(self._unsent), self._connection_window, self._stream_window, self._max_frame_size)) > 0:
            flags = _END_STREAM if size == len(self._unsent) else 0
            parts += (_FRAME_HEADER.pack(size << 8 | _DATA, flags, self._stream_id), self._unsent[:size])
            self._unsent = self._unsent[size:]
            self._connection_window -= size
            self._stream_window -= size
        if parts:
            self._transport.writelines(parts)

    def _handle_frame(self, frame_type: int, flags: int, stream_id: int, payload: bytearray) -> None:
        if frame_type == _DATA:
            self._chunks.append(payload)
            self._received_bytes += len(payload)
        elif frame_type == _HEADERS and flags & _END_STREAM:
            self._finish_call(payload)
        elif frame_type == _WINDOW_UPDATE and stream_id == 0:
            self._connection_window += int.from_bytes(payload, "big")
        elif frame_type == _WINDOW_UPDATE and stream_id == self._stream_id:
            self._stream_window += int.from_bytes(payload, "big")
        elif frame_type == _PING and not flags & _ACK:
            self._transport.write(_encode_frame(_PING, _ACK, 0, payload))
        elif frame_type == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", payload))
            initial_window = settings.get(_INITIAL_WINDOW_SIZE, self._initial_window)
            self._stream_window += initial_window - self._initial_window
            self._initial_window = initial_window
            self._max_frame_size = settings.get(_MAX_FRAME_SIZE, self._max_frame_size)
            self._transport.write(_encode_frame(_SETTINGS, _ACK, 0, b""))
        elif frame_type == _GOAWAY or (frame_type == _RST_STREAM and stream_id == self._stream_id and any(payload)):
            self._on_error(f"The server sent an HTTP/2 frame of type {frame_type}: {bytes(payload)!r}")

    def _finish_call(self, trailers: bytearray) -> None:
        message = b"".join(self._chunks)
        self._chunks.clear()
        if self._received_bytes > _RECEIVE_WINDOW_BYTES // 2:
            self._extend_receive_window(self._received_bytes)
            self._received_bytes = 0
        if len(message) == 5 + int.from_bytes(message[1:5], "big"):
            self._on_response(message[5:])
        else:
            self._on_error(f"The call failed with the trailers {bytes(trailers)!r}")

    def _extend_receive_window(self, byte_count: int) -> None:
        self._transport.write(_encode_frame(_WINDOW_UPDATE, 0, 0, byte_count.to_bytes(4, "big")))


def _encode_frame(frame_type: int, flags: int, stream_id: int, payload: bytes | bytearray) -> bytes:
    return _FRAME_HEADER.pack(len(payload) << 8 | frame_type, flags, stream_id) + payload


def _encode_headers(path: bytes) -> bytes:
    """POST and http from HPACK's static table, then four literals that enter the dynamic table."""
    fields = {b":path": path, b":authority": b"localhost", b"content-type": b"application/grpc", b"te": b"trailers"}
    literals = (b"\x40%c%b%c%b" % (len(name), name, len(value), value) for name, value in fields.items())
    return b"\x83\x86" + b"".join(literals)
