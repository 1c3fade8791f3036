"""The recent images of one rig camera."""

from collections import deque
from threading import Lock

import numpy as np

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.ingest.raw_image import RawImage

CATCH_UP_INTERVAL_NS = SECOND_NS // 15
MAX_CATCH_UP_STEPS = 60
_MAX_RETAINED_COUNT = 12
# Covers the largest time offset in both directions, at any frame rate up to 240 fps.
_DURATION_NS = 78 * SECOND_NS // 100
_MAX_IMAGE_COUNT = 192


class ImageBuffer:
    """Holds the last 0.78 s of images, and on request a subsample of older ones. Thread-safe."""

    def __init__(self) -> None:
        self._recent: deque[RawImage] = deque(maxlen=_MAX_IMAGE_COUNT)
        self._retained: deque[RawImage] = deque(maxlen=_MAX_RETAINED_COUNT)
        self._lock = Lock()

    def add_image(self, image: RawImage, retain_expired: bool = False) -> None:
        """With retain_expired, one expiring image in each CATCH_UP_INTERVAL_NS is kept."""
        with self._lock:
            self._recent.append(image)
            while abs(image.stamp_ns - self._recent[0].stamp_ns) > _DURATION_NS:
                expired = self._recent.popleft()
                if retain_expired and (
                    not self._retained
                    or abs(expired.stamp_ns - self._retained[-1].stamp_ns)
                    > 0.9 * CATCH_UP_INTERVAL_NS
                ):
                    self._retained.append(expired)

    def release_retained_images(self) -> None:
        with self._lock:
            self._retained.clear()

    def get_latest_stamp_ns(self) -> int | None:
        with self._lock:
            return self._recent[-1].stamp_ns if self._recent else None

    def find_nearest_image(self, stamp_ns: int) -> RawImage | None:
        with self._lock:
            images = (*self._retained, *self._recent)
        return min(images, key=lambda image: abs(image.stamp_ns - stamp_ns), default=None)

    def estimate_frame_interval_ns(self) -> float:
        """Return the mean interval of the recent images; infinity with fewer than two."""
        with self._lock:
            if len(self._recent) < 2:
                return np.inf
            duration_ns = abs(self._recent[-1].stamp_ns - self._recent[0].stamp_ns)
            return duration_ns / (len(self._recent) - 1)
