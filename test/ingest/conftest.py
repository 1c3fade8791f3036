from itertools import islice

import av
import cv2
import numpy as np
import pytest


@pytest.fixture(scope="session")
def phantom_images(phantom):
    """The first 20 RGB images of the simulated recording."""
    with av.open(phantom / "video.mp4") as video:
        return [frame.to_ndarray(format="rgb24") for frame in islice(video.decode(), 20)]


@pytest.fixture(scope="session")
def color_image():
    """A smooth 128x96 RGB image with no symmetry."""
    colors = np.random.default_rng(0).integers(30, 220, (3, 4, 3), np.uint8)
    return cv2.resize(colors, (128, 96), interpolation=cv2.INTER_CUBIC)


@pytest.fixture(scope="session")
def encode_video():
    def encode_images(
        file, images, format_name=None, configure=None, codec="libx264", options=None
    ):
        """Write RGB `images` at 30 fps. `configure` gets the container and the video stream."""
        height, width = images[0].shape[:2]
        with av.open(file, "w", format_name) as container:
            stream = container.add_stream(codec, 30, options or {}, width=width, height=height)
            stream.codec_context.thread_count = 1
            if configure is not None:
                configure(container, stream)
            for image in images:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
            container.mux(stream.encode(None))
        return file

    return encode_images
