"""The lines of a byte stream in any Unicode encoding, each as soon as it has arrived."""

import codecs
import re
from collections.abc import Iterator
from io import BufferedIOBase

from llmc.base.files import detect_encoding

_CHUNK_BYTES = 64 << 10
_LINE_END = re.compile(r"\r\n|\r|\n")

# Valid text never decodes to a lone surrogate, so one can mark the place of invalid bytes.
INVALID = "\udfff"
codecs.register_error("llmc.mark", lambda error: (INVALID, error.end))


def read_lines(stream: BufferedIOBase, limit: int) -> Iterator[str]:
    """Lines without their endings. Of one longer than `limit`, only enough is kept to show that it is."""
    parts: list[str] = []
    length, after_return = 0, False
    for text in _decode(stream):
        *whole, rest = _LINE_END.split(text.removeprefix("\n") if after_return else text)
        after_return = text.endswith("\r")
        for end in whole:
            yield "".join(parts) + end
            parts, length = [], 0
        if length <= limit:
            parts.append(rest)
            length += len(rest)
    if length:
        yield "".join(parts)


def _decode(stream: BufferedIOBase) -> Iterator[str]:
    data = b""
    # Four bytes tell the encoding, but a pipe may pause after a first line that is shorter.
    while len(data) < 4 and b"\n" not in data[1:] and (more := stream.read1(_CHUNK_BYTES)):
        data += more
    decoder = codecs.getincrementaldecoder(detect_encoding(data))("llmc.mark")
    while data:
        if text := decoder.decode(data):
            yield text
        data = stream.read1(_CHUNK_BYTES)
    yield decoder.decode(b"", final=True)
