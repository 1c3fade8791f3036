"""Gives each image the calibration of the endoscope that is in use."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.ingest.raw_image import RawImage
from endo_nav.io.scopes import Scope, read_scopes
from endo_nav.runtime.errors import EndoNavError

logger = logging.getLogger(__name__)


class ScopeSelector:
    """Changes the scope at the times in `settings.scopes`, or on the operator's command."""

    def __init__(self, settings: Settings) -> None:
        """Call `configure_source` next."""
        self._table_name = settings.scopes
        self._scope_index = -1  # before the first selection
        self._first_stamp_ns: int | None = None
        self._elapsed_s = -math.inf
        self._scopes: list[Scope] = []
        self._initial_calibration: CameraCalibration | None = None

    def configure_source(self, calibration: CameraCalibration | None, is_rectified: bool) -> None:
        """Read the table for this kind of images. Without `calibration`, images keep their own."""
        self._scopes = read_scopes(Path(self._table_name), is_rectified) if self._table_name else []
        self._initial_calibration = calibration

    def assign_calibration(self, image: RawImage) -> RawImage:
        """Call with each image, in order."""
        if self._first_stamp_ns is None:
            self._first_stamp_ns = image.stamp_ns
        elapsed_s = (image.stamp_ns - self._first_stamp_ns) / SECOND_NS
        for index, scope in enumerate(self._scopes):
            if self._elapsed_s < scope.start_s <= elapsed_s:
                self._select_scope(index)
        self._elapsed_s = max(self._elapsed_s, elapsed_s)
        if self._scope_index >= 0:
            return replace(image, calibration=self._scopes[self._scope_index].calibration)
        return replace(image, calibration=self._initial_calibration or image.calibration)

    def select_next_scope(self) -> str:
        """Use the row after the current one, or the first after the last."""
        if not self._scopes:
            raise EndoNavError("no scopes were given: set 'scopes' to a table of calibrations")
        self._select_scope((self._scope_index + 1) % len(self._scopes))
        return f"the scope is now {self._scopes[self._scope_index].name}"

    def _select_scope(self, index: int) -> None:
        self._scope_index = index
        logger.info("The scope is now %s", self._scopes[index].name)
