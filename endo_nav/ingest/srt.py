"""SRT streams. PyAV's FFmpeg is built without libsrt, so the system's ffmpeg relays the packets."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from endo_nav.runtime.errors import InputError

# The concat demuxer reads the address from standard input, which keeps a passphrase out of `ps`.
_RELAY_COMMAND = (
    "ffmpeg -loglevel quiet -protocol_whitelist pipe,srt -f concat -safe 0 -analyzeduration 1 "
    "-i pipe:0 -map 0:v:0 -c copy -flush_packets 1 -muxdelay 0 -f mpegts pipe:1"
)


@contextmanager
def relay_srt_stream(address: str, open_timeout_s: float, read_timeout_s: float) -> Iterator[str]:
    """Start the relay, and provide the FFmpeg URL of its MPEG-TS output."""
    escaped_address = "".join(address.splitlines()).replace("'", r"'\''")
    playlist = (
        f"file '{escaped_address}'\n"
        "option analyzeduration 500000\n"
        f"option listen_timeout {round(open_timeout_s * 1e6)}\n"
        f"option timeout {round(read_timeout_s * 1e6)}\n"
    )
    try:
        relay = subprocess.Popen(
            _RELAY_COMMAND.split(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
    except FileNotFoundError as error:
        raise InputError("srt:// needs the program ffmpeg: install that system package") from error
    assert relay.stdin is not None and relay.stdout is not None
    with relay:
        try:
            with suppress(BrokenPipeError), relay.stdin:
                relay.stdin.write(playlist.encode())
            # FFmpeg checks its timeout only between non-blocking reads.
            os.set_blocking(relay.stdout.fileno(), False)
            yield f"pipe:{relay.stdout.fileno()}"
        finally:
            relay.kill()
