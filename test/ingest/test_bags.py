import tempfile

import cv2
import numpy as np
import pytest
from rosbags import rosbag1
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.ingest.bags import select_topic
from endo_nav.ingest.messages import IMAGE_TYPE, load_typestore
from endo_nav.ingest.sources import open_recording, open_source
from endo_nav.io.calibration import write_calibration
from endo_nav.io.trajectory import read_trajectory
from endo_nav.pipeline.offline import run
from endo_nav.runtime.errors import InputError

STAMPS_NS = [round(index * 1e9 / 30) for index in range(20)]
RECORD_DELAY_NS = 10**7


def make_message(typestore, image, stamp_ns, *sequence_number):
    stamp = typestore.types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9))
    header = typestore.types["std_msgs/msg/Header"](*sequence_number, stamp, "")
    height, width = image.shape[:2]
    return typestore.types[IMAGE_TYPE](header, height, width, "rgb8", 0, 3 * width, image.ravel())


def write_bag(
    path,
    images,
    stamps_ns,
    plugin=StoragePlugin.MCAP,
    mode=None,
    has_stamps=True,
    topic="/scope/image_raw",
):
    typestore = load_typestore()
    writer = Writer(path, version=9, storage_plugin=plugin)
    if mode is not None:
        writer.set_compression(mode, CompressionFormat.ZSTD)
    with writer:
        connection = writer.add_connection(topic, IMAGE_TYPE, typestore=typestore)
        for stamp_ns, image in zip(stamps_ns, images, strict=False):
            message = make_message(typestore, image, stamp_ns if has_stamps else 0)
            data = typestore.serialize_cdr(message, IMAGE_TYPE)
            writer.write(connection, stamp_ns + RECORD_DELAY_NS, data)


def read_stamps_ns(path):
    return [image.stamp_ns for image in open_recording(path, Settings()).images]


@pytest.mark.parametrize("plugin", [StoragePlugin.MCAP, StoragePlugin.SQLITE3])
@pytest.mark.parametrize("mode", [CompressionMode.FILE, CompressionMode.MESSAGE])
def test_zstd_bag_is_read_with_or_without_metadata(
    tmp_path, monkeypatch, color_image, plugin, mode
):
    write_bag(bag := tmp_path / "bag", [color_image] * 20, STAMPS_NS, plugin, mode)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    source = open_recording(bag, Settings())
    assert list(tmp_path.iterdir()) == [bag]
    assert [image.stamp_ns for image in source.images] == STAMPS_NS
    (bag / "metadata.yaml").unlink()
    assert read_stamps_ns(bag) == read_stamps_ns(next(bag.iterdir())) == STAMPS_NS


def test_split_ros2_bag_is_read_in_numeric_order(tmp_path, color_image):
    (tmp_path / "split").mkdir()
    for number, stamps_ns in ((9, STAMPS_NS[:8]), (10, STAMPS_NS[8:])):
        write_bag(part := tmp_path / f"bag_{number}", [color_image] * 20, stamps_ns)
        next(part.glob("*.mcap")).rename(tmp_path / "split" / f"bag_{number}.mcap")
    assert read_stamps_ns(tmp_path / "split") == STAMPS_NS
    (part / "metadata.yaml").rename(tmp_path / "split/metadata.yaml")
    (tmp_path / "split/bag_10.mcap").unlink()
    with pytest.raises(InputError, match=r"bag_10\.mcap is missing"):
        read_stamps_ns(tmp_path / "split")


def test_split_ros1_bag_is_read_in_numeric_order(tmp_path, color_image):
    typestore = get_typestore(Stores.ROS1_NOETIC)
    for name, stamps_ns in (("10-59-59_9", STAMPS_NS[:8]), ("11-00-00_10", STAMPS_NS[8:])):
        with rosbag1.Writer(tmp_path / f"scope_{name}.bag") as writer:
            connection = writer.add_connection("/image_raw", IMAGE_TYPE, typestore=typestore)
            for stamp_ns in stamps_ns:
                message = make_message(typestore, color_image, stamp_ns, 0)
                writer.write(
                    connection, stamp_ns + 1, typestore.serialize_ros1(message, IMAGE_TYPE)
                )
    assert read_stamps_ns(tmp_path) == STAMPS_NS


def test_zero_header_stamps_are_replaced_by_record_times(tmp_path, color_image):
    write_bag(tmp_path / "bag", [color_image] * 20, STAMPS_NS, has_stamps=False)
    source = open_recording(tmp_path / "bag", Settings())
    assert [image.stamp_ns - RECORD_DELAY_NS for image in source.images] == STAMPS_NS
    assert "record times" in source.warnings[0]


def test_topic_is_selected_by_its_base_name():
    topics = ["/a/image/compressed", "/a/image", "/a/depth/compressedDepth"]
    assert select_topic(topics[:2], "", "image_topic") == "/a/image"
    assert select_topic(topics, "a/image/compressed", "image_topic") == "/a/image/compressed"
    assert select_topic(topics, "/a/depth", "depth_topic") == "/a/depth/compressedDepth"


def test_lossless_copies_give_the_same_trajectory(tmp_path, phantom, phantom_images, encode_video):
    def set_pixel_format(_, stream):
        stream.codec_context.pix_fmt = "bgr0"

    (tmp_path / "images").mkdir()
    for number, image in enumerate(phantom_images):
        cv2.imwrite(str(tmp_path / "images" / f"frame{number}.png"), image[..., ::-1])
    encode_video(tmp_path / "video.mkv", phantom_images, configure=set_pixel_format, codec="ffv1")
    write_bag(tmp_path / "mcap", phantom_images, STAMPS_NS)
    write_bag(tmp_path / "sqlite", phantom_images, STAMPS_NS, StoragePlugin.SQLITE3)
    for name in ("video.mkv", "images", "mcap", "sqlite"):
        run(tmp_path / name, phantom / "camera.yaml", tmp_path / "out" / name)
    assert len({path.read_text() for path in tmp_path.glob("out/*/trajectory.tum")}) == 1
    assert np.size(read_trajectory(tmp_path / "out/mcap/trajectory.tum")[0]) == 19


@pytest.mark.parametrize(("topic", "expected_k1"), [("/image_raw", -0.2), ("/image_rect", 0)])
def test_later_scopes_of_a_rectified_topic_have_no_distortion(
    tmp_path, color_image, topic, expected_k1
):
    write_bag(tmp_path / "bag", [color_image] * 20, STAMPS_NS, topic=topic)
    K = np.array([[80.0, 0, 64], [0, 80, 48], [0, 0, 1]])
    calibration = CameraCalibration(128, 96, K, "plumb_bob", np.array([-0.2, 0, 0, 0, 0]))
    write_calibration(camera := tmp_path / "camera.yaml", calibration)
    (table := tmp_path / "scopes.csv").write_text("camera,start_s\ncamera.yaml,0.3\n")
    source = open_source(str(tmp_path / "bag"), camera, Settings(scopes=str(table)))
    assert {image.calibration.distortion[0] for image in source.images} == {expected_k1}
