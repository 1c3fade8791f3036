import logging

import pytest

from endo_nav.cli.main import create_program
from endo_nav.cli.options import parse_settings
from endo_nav.runtime.errors import InputError


def invoke_program(*argv):
    create_program()([str(argument) for argument in argv], standalone_mode=False)


@pytest.mark.parametrize(
    "argv", [("--log-level", "debug", "settings"), ("settings", "--log-level", "DEBUG")]
)
def test_log_level_is_accepted_before_and_after_the_command(log_handlers, capsys, argv):
    invoke_program(*argv)
    logging.getLogger("endo_nav.test").debug("details")
    assert "details" in capsys.readouterr().err


def test_training_exits_without_a_leak_report(run_cli, tmp_path):
    output_path = tmp_path / "edges.safetensors"
    assert str(output_path) in run_cli("train", "edges", "--steps", 1, "--out", output_path)


@pytest.mark.parametrize("assignment", ["path=x", "side", "=1", "tracking=1"])
def test_malformed_assignment_is_an_input_error(assignment):
    with pytest.raises(InputError):
        parse_settings(None, [assignment])


@pytest.mark.parametrize("command", ["run", "register", "compare"])
@pytest.mark.parametrize("content", [None, b"not a volume"])
def test_error_does_not_contain_the_ct_path(
    tmp_path, phantom, registered_run_directory, command, content
):
    ct_path = tmp_path / "Doe Jane" / "head.nrrd"
    if content is not None:
        ct_path.parent.mkdir()
        ct_path.write_bytes(content)
    video_options = phantom / "video.mp4", "--camera", phantom / "camera.yaml", "--out", tmp_path
    argv = {
        "run": (*video_options, "--ct", ct_path),
        "register": (registered_run_directory, "--ct", ct_path),
        "compare": (registered_run_directory, ct_path),
    }[command]
    with pytest.raises(InputError, match="CT") as raised:
        invoke_program(command, *argv)
    assert "Doe" not in str(raised.value)
