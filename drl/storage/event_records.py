"""The records of a TensorBoard event file, checked against their checksums.

TensorBoard's own reader and writer work those out in Python, which is too slow for short episodes or many runs.
"""

import struct
from functools import lru_cache

import google_crc32c

# A record is a length, the length's checksum, that many bytes, and their checksum.
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_HEADER_BYTES = _LENGTH.size + _CHECKSUM.size


class ChecksumError(ValueError):
    pass


def pack_record(record: bytes) -> bytes:
    length = _LENGTH.pack(len(record))
    return length + _CHECKSUM.pack(_checksum(length)) + record + _CHECKSUM.pack(_checksum(record))


def read_records(contents: bytes) -> list[bytes]:
    """Leaves out a last record that is incomplete: still being written, or cut off or zeroed by a crash."""
    records = []
    position, written = 0, len(contents.rstrip(b"\0"))
    while (start := position + _HEADER_BYTES) <= written:
        end = start + _length(contents[position:start])
        if (position := end + _CHECKSUM.size) > len(contents):
            break
        record = contents[start:end]
        if (_checksum(record),) == _CHECKSUM.unpack_from(contents, end):
            records.append(record)
        elif position <= written:
            raise ChecksumError(f"the record at byte {start} does not match its checksum")
    return records


@lru_cache(maxsize=1024)  # a log has few different lengths
def _length(header: bytes) -> int:
    if (_checksum(header[: _LENGTH.size]),) != _CHECKSUM.unpack_from(header, _LENGTH.size):
        raise ChecksumError("a record's length does not match its checksum")
    return _LENGTH.unpack_from(header)[0]


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as the format asks."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
