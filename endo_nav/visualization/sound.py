"""Alert tones, played with ALSA's aplay."""

import io
import logging
import shutil
import subprocess
import wave
from threading import Event, Thread

import numpy as np

from endo_nav.guidance.state import GuidanceState
from endo_nav.guidance.status import AlertTone, select_alert_tone
from endo_nav.runtime.errors import InputError

logger = logging.getLogger(__name__)

_SAMPLE_RATE_HZ = 22_050
_PLAYBACK_TIMEOUT_S = 5.0
# The frequencies in Hz of a tone's pulses, the duration of each, and the pause that follows.
_PATTERNS = {
    AlertTone.POSE_LOST: ((660, 440), 0.2, 0.0),
    AlertTone.NEAR: ((880, 880), 0.12, 0.8),
    AlertTone.INSIDE: ((1320, 1320, 1320, 1320), 0.08, 0.1),
}


def synthesize_tone(tone: AlertTone) -> bytes:
    """Return a WAV file."""
    frequencies_hz, pulse_s, _ = _PATTERNS[tone]
    times_s = np.arange(int(pulse_s * _SAMPLE_RATE_HZ)) / _SAMPLE_RATE_HZ
    envelope = np.interp(times_s / pulse_s, (0, 0.1, 0.6, 0.7), (0, 1, 1, 0))
    samples = 20_000 * envelope * np.sin(2 * np.pi * np.outer(frequencies_hz, times_s))
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, _SAMPLE_RATE_HZ, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    return buffer.getvalue()


class AlertSound:
    """Repeats a proximity tone while its alert lasts, and plays the tone of a lost pose once."""

    def __init__(self) -> None:
        if shutil.which("aplay") is None:
            raise InputError("guidance.sound=true needs the aplay program: install alsa-utils")
        self.error = ""  # why the last tone could not be played
        self._tone: AlertTone | None = None
        self._is_closed = False
        self._change_event = Event()
        self._thread = Thread(target=self._run_playback_loop, name="alert sound", daemon=True)
        self._thread.start()

    def update_state(self, state: GuidanceState) -> None:
        tone = select_alert_tone(state)
        if tone != self._tone:
            self._tone = tone
            self._change_event.set()

    def close(self) -> None:
        self._is_closed = True
        self._change_event.set()
        self._thread.join()

    def _run_playback_loop(self) -> None:
        pause_s = None
        while True:
            self._change_event.wait(pause_s)
            self._change_event.clear()
            if self._is_closed:
                return
            tone = self._tone
            pause_s = None
            if tone is not None:
                self._play_tone(tone)
                pause_s = _PATTERNS[tone][2] or None

    def _play_tone(self, tone: AlertTone) -> None:
        try:
            subprocess.run(
                ["aplay", "--quiet"],
                input=synthesize_tone(tone),
                capture_output=True,
                timeout=_PLAYBACK_TIMEOUT_S,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            if not self.error:
                logger.warning("Alert tones cannot be played: %s", error)
            self.error = f"alert tones cannot be played: {error}"
        else:
            self.error = ""
