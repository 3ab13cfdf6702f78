"""Pads DLLs so that each section begins on a page of the file. Their code and data stay as they are.

Wine maps such a file, but must copy any other into memory at every start, and TensorFlow's is a gigabyte. Only the
tests' own Python is treated so, and nothing that is shipped.
"""

import mmap
import struct
import sys
from pathlib import Path

PAGE = 4096
# Offsets in the PE format: from the start of the file, from the signature, and within a section's header.
SIGNATURE_AT = 0x3C
SECTION_COUNT, OPTIONAL_HEADER_SIZE, OPTIONAL_HEADER = 6, 20, 24
FILE_ALIGNMENT, HEADERS_SIZE = OPTIONAL_HEADER + 36, OPTIONAL_HEADER + 60
RAW_SIZE_AND_PLACE, SECTION_HEADER_SIZE = 16, 40


def align(path):
    padded = path.with_suffix(".padded")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as old:
        headers = bytearray(old[:PAGE])
        (signature,) = struct.unpack_from("<I", headers, SIGNATURE_AT)
        if struct.unpack_from("<I", headers, signature + FILE_ALIGNMENT) == (PAGE,):
            return
        (count,) = struct.unpack_from("<H", headers, signature + SECTION_COUNT)
        (optional_size,) = struct.unpack_from("<H", headers, signature + OPTIONAL_HEADER_SIZE)
        sections = signature + OPTIONAL_HEADER + optional_size
        with padded.open("wb") as new:
            new.seek(PAGE)
            for index in range(count):
                fields = sections + index * SECTION_HEADER_SIZE + RAW_SIZE_AND_PLACE
                size, place = struct.unpack_from("<II", headers, fields)
                padding = bytes(-size % PAGE)
                struct.pack_into("<II", headers, fields, size + len(padding), new.tell() if size else 0)
                new.writelines([old[place : place + size], padding])
            struct.pack_into("<I", headers, signature + FILE_ALIGNMENT, PAGE)
            struct.pack_into("<I", headers, signature + HEADERS_SIZE, PAGE)
            new.seek(0)
            new.write(headers)
    padded.replace(path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        align(Path(name))
