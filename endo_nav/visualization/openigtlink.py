"""Transforms, video and status for 3D Slicer, over OpenIGTLink."""

import logging
import socket
from binascii import crc_hqx
from contextlib import suppress

import pyigtl

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError
from endo_nav.visualization.slicer_scene import convert_poses_to_ras_mm

logger = logging.getLogger(__name__)

_SEND_TIMEOUT_S = 0.2
_MAX_DEVICE_NAME_LENGTH = 20
_TRANSFORM_SUFFIX = "ToRas"


def format_device_name(instrument_name: str) -> str:
    """A name that is too long ends in its checksum, so that similar names stay distinct."""
    max_length = _MAX_DEVICE_NAME_LENGTH - len(_TRANSFORM_SUFFIX)
    if len(instrument_name) > max_length:
        checksum = f"_{crc_hqx(instrument_name.encode(), 0):04x}"
        instrument_name = instrument_name[: max_length - len(checksum)] + checksum
    return instrument_name + _TRANSFORM_SUFFIX


class IgtlServer:
    """Sends to every connected client and reads nothing.

    pyigtl only packs the messages, because its own server cannot be bound to a given address.
    """

    def __init__(self, address: str, port: int) -> None:
        try:
            self._listener = socket.create_server((address, port))
        except OSError as error:
            raise InputError(
                f"cannot serve OpenIGTLink on igtl_address={address}, igtl_port={port}: "
                f"{error.strerror}"
            ) from error
        self._listener.setblocking(False)
        self._clients: list[socket.socket] = []
        self.port: int = self._listener.getsockname()[1]

    def close(self) -> None:
        for connection in (*self._clients, self._listener):
            connection.close()

    def send_frame(
        self, time_s: float, status: str, image: Array | None, ct_poses: dict[str, Array]
    ) -> None:
        """`image` is RGB bytes. Each of ct_poses, in LPS metres, is sent as NAMEToRas in mm."""
        with suppress(BlockingIOError):
            client, _ = self._listener.accept()
            client.settimeout(_SEND_TIMEOUT_S)
            self._clients.append(client)
        if not self._clients:
            return
        ascii_status = status.encode("ascii", "replace").decode()
        messages = [pyigtl.StringMessage(ascii_status, time_s, "Status")]
        if image is not None:
            messages.append(pyigtl.ImageMessage(image[None], timestamp=time_s, device_name="Video"))
        for name, T_ct_tip in ct_poses.items():
            T_ras_tip = convert_poses_to_ras_mm(T_ct_tip)
            messages.append(pyigtl.TransformMessage(T_ras_tip, time_s, format_device_name(name)))
        content = b"".join(message.pack() for message in messages)
        for client in list(self._clients):
            try:
                client.sendall(content)
            except OSError as error:
                logger.info("An OpenIGTLink client was disconnected: %s", error)
                self._clients.remove(client)
                client.close()
