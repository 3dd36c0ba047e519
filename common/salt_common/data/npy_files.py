"""Opens the arrays of an .npz file or of .npy files, memory-mapped unless they are compressed."""

import math
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from salt_common.errors import InputError, LimitError, summarize_error

MAX_ARRAY_BYTES = 8 << 30
NPY_SUFFIX = ".npy"

ArrayLoaders = dict[str, Callable[[], NDArray]]
"""A function that loads each array, by the array's name. It raises InputError if the array is unreadable."""

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


@contextmanager
def open_npz(path: Path) -> Iterator[ArrayLoaders]:
    """Yield the loaders of the arrays in an .npz file. The arrays stay valid after the block.

    Raises:
        InputError: The file is damaged.
        LimitError: The compressed arrays expand to more than MAX_ARRAY_BYTES.
    """
    with _translate_errors(path):
        archive = zipfile.ZipFile(path)
    with archive:
        entries = archive.infolist()
        if sum(entry.file_size for entry in entries if not _is_uncompressed(entry)) > MAX_ARRAY_BYTES:
            raise LimitError(
                f"{path} unpacks to over {MAX_ARRAY_BYTES >> 30} GiB. Save it uncompressed, with numpy.savez."
            )
        yield {
            entry.filename.removesuffix(NPY_SUFFIX): partial(_load_member, archive, entry, path) for entry in entries
        }


def list_npy_files(directory: Path, file_names: list[str]) -> ArrayLoaders:
    """Return the loaders of the .npy files among `file_names`."""
    paths = [directory / name for name in file_names if name.endswith(NPY_SUFFIX)]
    return {path.stem: partial(_load_file, path) for path in paths}


def _load_file(path: Path) -> NDArray:
    with _translate_errors(path):
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))


def _load_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path) -> NDArray:
    with _translate_errors(path), archive.open(entry) as member:
        read_header = _HEADER_READERS.get(np.lib.format.read_magic(member))
        if read_header and _is_uncompressed(entry):
            shape, is_fortran_order, dtype = read_header(member)
            header_bytes = member.tell()
            if not dtype.hasobject and 0 < math.prod(shape) * dtype.itemsize == entry.file_size - header_bytes:
                while member.read(1 << 20):  # zipfile checks the CRC at the end
                    pass
                offset = _find_content_offset(path, entry) + header_bytes
                return np.asarray(np.memmap(path, dtype, "r", offset, shape, "F" if is_fortran_order else "C"))
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _is_uncompressed(entry: zipfile.ZipInfo) -> bool:
    return entry.compress_type == zipfile.ZIP_STORED and entry.compress_size == entry.file_size


def _find_content_offset(path: Path, entry: zipfile.ZipInfo) -> int:
    with path.open("rb") as file:
        file.seek(entry.header_offset)
        return entry.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # each decompressor, and NumPy's header parser, raises different exception types
        raise InputError(
            f"{path} is damaged, or is not a NumPy file of numeric and string arrays ({summarize_error(error)}).\n"
            "Save the arrays with numpy.savez, after astype(str) for any names, or use class directories."
        ) from error
