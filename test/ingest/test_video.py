import io
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.ingest.sources import open_recording
from endo_nav.ingest.video import open_video, select_decoder_thread_count
from endo_nav.runtime.errors import InputError


def read_images(path, **options):
    return list(open_recording(path, Settings(), **options).images)


def assert_images(images, expected, count, fps=30):
    stamps_s = [image.stamp_ns / 1e9 for image in images]
    assert stamps_s == pytest.approx(np.arange(count) / fps, abs=1e-6)
    assert np.abs(images[-1].convert_to_rgb() - expected.astype(int)).mean() < 4


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_rotation_flag_is_applied(tmp_path, encode_video, color_image, degrees, is_mirrored):
    def set_rotation(_, stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    path = encode_video(tmp_path / "a.mp4", [color_image] * 3, configure=set_rotation)
    expected = np.rot90(color_image, degrees // 90)
    assert_images(read_images(path), expected[:, ::-1] if is_mirrored else expected, 3)


def test_oblique_rotation_flag_is_refused(tmp_path, encode_video, color_image):
    def set_rotation(_, stream):
        stream.set_display_rotation(30)

    with pytest.raises(InputError, match=r"a\.mp4: .*30.0 degrees"):
        read_images(encode_video(tmp_path / "a.mp4", [color_image], configure=set_rotation))


def test_non_square_pixels_are_resampled_unless_calibrated(tmp_path, encode_video, color_image):
    def set_aspect_ratio(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    stored_image = cv2.resize(color_image, (96, 96))
    path = encode_video(tmp_path / "a.mp4", [stored_image] * 3, configure=set_aspect_ratio)
    assert_images(read_images(path), color_image, 3)
    K = np.array([[60.0, 0, 48], [0, 80, 48], [0, 0, 1]])
    calibration = CameraCalibration(96, 96, K, "plumb_bob", np.zeros(5))
    assert_images(read_images(path, calibration=calibration), stored_image, 3)


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts", "a.flv"])
def test_longer_audio_is_not_a_truncated_video(tmp_path, color_image, name):
    with av.open(tmp_path / name, "w") as container:
        video = container.add_stream("libx264", 30, width=128, height=96)
        audio = container.add_stream("aac", 8000, layout="mono")
        for _ in range(9):
            container.mux(video.encode(av.VideoFrame.from_ndarray(color_image, "rgb24")))
        container.mux(video.encode(None))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 32000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux([*audio.encode(silence), *audio.encode(None)])
    assert_images(read_images(tmp_path / name), color_image, 9)


def test_truncated_matroska_file_is_refused(tmp_path, encode_video, color_image):
    path = encode_video(tmp_path / "a.mkv", [color_image] * 90, options={"g": "1"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    with pytest.raises(InputError, match="incomplete"):
        read_images(path)


def test_parts_are_one_recording(tmp_path, encode_video, color_image):
    for number, image in ((9, color_image // 2), (10, color_image // 3), (11, color_image)):
        encode_video(tmp_path / f"VID_{number}.MP4", [image] * 4, "mp4")
    cv2.imwrite(str(tmp_path / "thumbnail.jpg"), color_image)
    assert_images(read_images(tmp_path), color_image, 12)
    (tmp_path / "VID_10.MP4").rename(tmp_path / "other.mp4")
    with pytest.raises(InputError, match="more than one recording"):
        read_images(tmp_path)
    (tmp_path / "other.mp4").unlink()
    with pytest.raises(InputError, match=r"missing between .*VID_9"):
        read_images(tmp_path)


def write_dicom_video(path, syntax, frames, fragment_count=1):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(np.zeros((6, 96, 128, 3), np.uint8), "RGB", 8)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.SOPClassUID = uid.VideoEndoscopicImageStorage
    dataset.PatientName = "Doe^Jane"
    dataset.PhotometricInterpretation = "YBR_FULL_422"
    dataset.FrameTime = 50
    dataset.PixelData = encapsulate(frames, fragment_count, has_bot=False)
    dataset["PixelData"].is_undefined_length = True
    dataset.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize(("format_name", "fps"), [("mp4", 30), ("mpegts", 30), ("h264", 20)])
@pytest.mark.parametrize("fragment_count", [1, 3])
def test_dicom_h264_video_is_read(
    tmp_path, encode_video, color_image, format_name, fps, fragment_count
):
    stream = encode_video(io.BytesIO(), [color_image] * 6, format_name).getvalue()
    path = write_dicom_video(tmp_path / "IM1", uid.MPEG4HP41F, [stream], fragment_count)
    assert_images(read_images(path), color_image, 6, fps)


def test_dicom_jpeg_frames_are_read_without_patient_attributes(tmp_path, color_image):
    jpeg = cv2.imencode(".jpg", color_image[..., ::-1])[1].tobytes()
    path = write_dicom_video(tmp_path / "a.dcm", uid.JPEGBaseline8Bit, [jpeg] * 6)
    source = open_recording(path, Settings())
    assert_images(list(source.images), color_image, 6, 20)
    assert "Doe" not in repr(source)
    path.write_bytes(path.read_bytes()[: -3 * len(jpeg)])
    with pytest.raises(InputError, match="incomplete"):
        read_images(path)


@pytest.mark.parametrize(
    ("height", "core_count", "expected"),
    [(480, 2, 1), (1080, 2, 1), (2160, 2, 1), (2160, 4, 3), (1080, 64, 4)],
)
def test_decoder_threads_follow_the_image_size_and_the_cores(height, core_count, expected):
    assert select_decoder_thread_count(height * height * 16 // 9, core_count) == expected


def test_decoder_threads_change_no_image_or_stamp(
    tmp_path, monkeypatch, encode_video, phantom_images
):
    path = encode_video(tmp_path / "video.mp4", phantom_images)
    decoded = []
    for thread_count in (1, 3):
        monkeypatch.setattr(
            "endo_nav.ingest.video.select_decoder_thread_count", lambda *_, n=thread_count: n
        )
        images = open_video(path).images
        decoded.append([(image.stamp_ns, image.convert_to_rgb().tobytes()) for image in images])
    assert len(decoded[0]) == len(phantom_images)
    assert decoded[0] == decoded[1]
