"""Reads the members of a .zip file in place. Nothing is extracted, so a member's name is never a path on disk."""

import io
import stat
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from salt_common.errors import InputError, LimitError, summarize_error

MAX_CENTRAL_DIRECTORY_BYTES = 128 << 20
MAX_MEMBER_BYTES = 256 << 20
MAX_EXPANSION_RATIO = 100
MAX_UNCHECKED_EXPANSION_BYTES = 1 << 30

_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800
# In older Python releases, zipfile does not bound the output of the other decompressors.
_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_REMEDY = "Extract it, and give the directory."


class _BoundedReader(io.BufferedReader):
    """Refuses a large read. ZipFile reads the central directory in one call, before its size can be checked."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_CENTRAL_DIRECTORY_BYTES:
            raise LimitError(
                f"The list of files in {self.name} exceeds {MAX_CENTRAL_DIRECTORY_BYTES >> 20} MiB. {_REMEDY}"
            )
        return super().read(size)


class Archive:
    """An open .zip file, which is closed once no member refers to it.

    Raises:
        InputError: The file is damaged or encrypted, or has an unsupported compression method.
        LimitError: The central directory or the expanded size exceeds its limit.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        file = _BoundedReader(io.FileIO(str(path)))
        weakref.finalize(self, file.close)
        try:
            self._zip_file = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"{path} is damaged or incomplete, or is not a .zip file ({summarize_error(error)}). Download it again."
            ) from error
        self._check_entries()

    def list_members(self, warn: Callable[[str], None]) -> Iterator["ArchiveMember"]:
        """Yield the regular files. `warn` receives a message for each link, and for each name with a `..`."""
        for entry in self._zip_file.infolist():
            name = _decode_name(entry).replace("\\", "/")
            parts = [part for part in name.split("/") if part not in ("", ".")]
            if not parts or name.endswith("/"):
                continue
            if ".." in parts:
                warn(f"Skipped {name[:200]} in {self.path}: its name refers to a parent directory.")
            elif stat.S_ISLNK(entry.external_attr >> 16):
                warn(f"Skipped {name[:200]} in {self.path}: it is a symbolic link.")
            else:
                relative_path = "/".join(parts)
                yield ArchiveMember(self, entry, name if name == relative_path else relative_path)  # shares the string

    def read_entry(self, entry: zipfile.ZipInfo) -> bytes:
        """Return the content of `entry`, checked against its CRC, and never more than the size that it declares."""
        content = io.BytesIO()
        with self._lock, self._zip_file.open(entry) as file:
            while chunk := file.read(1 << 20):
                content.write(chunk)
        return content.getvalue()

    def _check_entries(self) -> None:
        entries = self._zip_file.infolist()
        expanded_bytes = sum(entry.file_size for entry in entries)
        if expanded_bytes > max(MAX_UNCHECKED_EXPANSION_BYTES, MAX_EXPANSION_RATIO * self.path.stat().st_size):
            raise LimitError(
                f"{self.path} expands to {expanded_bytes / 2**30:,.1f} GiB, which is over {MAX_EXPANSION_RATIO} times "
                "its size. If you trust it, extract it, and give the directory."
            )
        for entry in entries:
            if entry.flag_bits & _ENCRYPTED_FLAG:
                raise InputError(f"{self.path} is encrypted. {_REMEDY}")
            if entry.compress_type not in _COMPRESSION_METHODS:
                raise InputError(f"{self.path} uses compression method {entry.compress_type}, not Deflate. {_REMEDY}")


@dataclass(frozen=True, slots=True, eq=False)
class ArchiveMember:
    """A file in an archive, at the `relative_path` with forward slashes."""

    archive: Archive
    entry: zipfile.ZipInfo
    relative_path: str

    def __str__(self) -> str:
        return f"{self.archive.path}/{self.relative_path}"

    @property
    def name(self) -> str:
        """The last component of the path."""
        return self.relative_path.rpartition("/")[2]

    def read_bytes(self, max_bytes: int = MAX_MEMBER_BYTES) -> bytes:
        """Return the content. Raise InputError if it is damaged, or has more than `max_bytes`."""
        if self.entry.file_size > max_bytes:
            raise InputError(f"{self} exceeds the limit of {max_bytes >> 20} MiB for such a file in a .zip. {_REMEDY}")
        try:
            return self.archive.read_entry(self.entry)
        except Exception as error:  # zipfile and zlib raise many exception types on damaged data
            raise InputError(f"{self} is damaged ({summarize_error(error)}). Download the archive again.") from error


def _decode_name(entry: zipfile.ZipInfo) -> str:
    """Return the name of `entry`. macOS writes UTF-8 names without the flag, which zipfile reads as code page 437."""
    if not entry.filename.isascii() and not entry.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename
