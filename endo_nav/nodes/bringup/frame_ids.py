"""The names of the TF frames."""

CT_FRAME = "ct"
MAP_FRAME = "map"
OPTICAL_FRAME = "endoscope_optical"
RIG_FRAME = "rig"


def resolve_frame_prefix(frame_prefix: str, namespace: str) -> str:
    """Return the text that precedes every frame name: "" or a name that ends in a slash.

    `/tf` is shared by all namespaces, so an empty `frame_prefix` selects `namespace`.
    """
    name = (frame_prefix or namespace).strip("/")
    return f"{name}/" if name else ""
