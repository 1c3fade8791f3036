import logging

import pytest

from endo_nav.runtime import logs
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.logs import LOG_FILE, RUN_ID_FILE, open_log_file, redact_text

logger = logging.getLogger("endo_nav.test")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rtsp://user:secret@host:554/a", "rtsp://host:554/a"),
        ("rtsp:/user:secret@host/a does not exist", "rtsp:/host/a does not exist"),
        ("rtmps://user:se@c/r?et@host/a", "rtmps://host/a"),
        ("rtsp://user:top secret@host/a", "rtsp://host/a"),
        ("rtsp://user:1234@host/a", "rtsp://host/a"),
        ("srt://host:9000?passphrase=secret: refused", "srt://host:9000?passphrase=***: refused"),
        ("http://[::1]:80/a, ask a@b", "http://[::1]:80/a, ask a@b"),
        ("rtsp://host:554/a, ask a@b", "rtsp://host:554/a, ask a@b"),
    ],
)
def test_url_credentials_are_removed(text, expected):
    assert redact_text(text) == expected
    assert str(InputError(text)) == expected


def test_ct_path_is_removed_in_every_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs.register_ct_path("Doe Jane")
    for path in ("Doe Jane", "Doe Jane/IM1", tmp_path / "Doe Jane" / "series" / "IM1"):
        assert redact_text(f"cannot read {path}: denied") == "cannot read the CT: denied"
    assert redact_text("Doe Janet.mp4") == "Doe Janet.mp4"


def test_log_file_and_console_are_redacted(tmp_path, capsys, log_handlers):
    ct_path = tmp_path / "Doe.nrrd"
    logs.register_ct_path(ct_path)
    logger.info("buffered: %s", "rtsp://user:secret@host")
    open_log_file(tmp_path)
    logger.debug("below the default level")
    try:
        raise OSError(str(ct_path))
    except OSError:
        logger.exception("failed")
    text = (tmp_path / LOG_FILE).read_text()
    console_text = capsys.readouterr().err
    assert "buffered: rtsp://host" in text
    assert "below" not in text
    assert "buffered" not in console_text
    assert all("OSError: the CT" in each and "Doe" not in each for each in (text, console_text))


def test_records_wait_until_the_directory_belongs_to_the_run(tmp_path, log_handlers):
    (tmp_path / RUN_ID_FILE).write_text("earlier")
    open_log_file(tmp_path, "current")
    logger.info("first")
    assert not (tmp_path / LOG_FILE).exists()
    (tmp_path / RUN_ID_FILE).write_text("current")
    logger.info("second")
    assert len((tmp_path / LOG_FILE).read_text().splitlines()) == 2


def test_full_disk_raises_nothing_and_loses_no_record(tmp_path, capsys, log_handlers):
    (tmp_path / LOG_FILE).symlink_to("/dev/full")
    open_log_file(tmp_path)
    logger.info("first")
    (tmp_path / LOG_FILE).unlink()
    logger.info("second")
    assert len((tmp_path / LOG_FILE).read_text().splitlines()) == 2
    assert not capsys.readouterr().err
