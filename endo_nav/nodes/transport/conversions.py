"""Conversions between the core's types and standard ROS messages."""

import math
import struct
from typing import Any

import cv2
import numpy as np
from builtin_interfaces.msg import Time
from geometry_msgs.msg import (
    Point,
    Pose,
    PoseWithCovarianceStamped,
    Quaternion,
    Transform,
    TransformStamped,
    Vector3,
)
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, PointCloud2, PointField
from std_msgs.msg import Header

from endo_nav.geometry.camera import CameraCalibration, PinholeCamera
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import convert_pose_to_rotvec, convert_tum_to_poses
from endo_nav.ingest.messages import get_image_rows
from endo_nav.ingest.raw_image import decode_image_array
from endo_nav.nodes.bringup.frame_ids import OPTICAL_FRAME
from endo_nav.runtime.arrays import Array

_JPEG_QUALITY = 98  # high enough to track on
# For each image encoding, the dtype and the shape of one pixel.
_PIXEL_LAYOUTS: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {
    "rgb8": (np.dtype("u1"), (3,)),
    "mono8": (np.dtype("u1"), ()),
    "32FC1": (np.dtype("f4"), ()),
}
_POINT_FIELD_TYPES = {"<f4": PointField.FLOAT32, "<u4": PointField.UINT32}


def make_header(stamp_ns: int, frame_id: str) -> Any:
    seconds, nanoseconds = divmod(int(stamp_ns), SECOND_NS)
    return Header(stamp=Time(sec=seconds, nanosec=nanoseconds), frame_id=frame_id)


def get_serialized_stamp_ns(content: bytes) -> int:
    """Return the stamp of a CDR-serialized message whose first field is a header."""
    seconds, nanoseconds = struct.unpack_from("<iI" if content[1] else ">iI", content, 4)
    return int(seconds * SECOND_NS + nanoseconds)


def make_image_message(stamp_ns: int, image: Array, frame_id: str = OPTICAL_FRAME) -> Any:
    """Convert an RGB or grayscale uint8 image, or a float32 plane."""
    layout = (image.dtype, image.shape[2:])
    message = Image(
        header=make_header(stamp_ns, frame_id),
        height=image.shape[0],
        width=image.shape[1],
        encoding=next(name for name, each in _PIXEL_LAYOUTS.items() if each == layout),
        step=image[0].nbytes,
    )
    message.data.frombytes(np.ascontiguousarray(image).data.cast("B"))
    return message


def make_compressed_message(stamp_ns: int, image: Array, frame_id: str = OPTICAL_FRAME) -> Any:
    """Encode an RGB image as JPEG, and a mask as PNG."""
    message = CompressedImage(header=make_header(stamp_ns, frame_id))
    if image.ndim == 3:
        message.format = "rgb8; jpeg compressed bgr8"
        bgr_image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        _, content = cv2.imencode(".jpg", bgr_image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    else:
        message.format = "mono8; png compressed mono8"
        _, content = cv2.imencode(".png", image)
    message.data.frombytes(content.tobytes())
    return message


def decode_image(message: Any) -> Array:
    """Invert make_image_message or make_compressed_message."""
    if isinstance(message, CompressedImage):
        flags = cv2.IMREAD_COLOR_RGB if "rgb8" in message.format else cv2.IMREAD_GRAYSCALE
        return decode_image_array(bytes(message.data), "a compressed image", flags)
    dtype, pixel_shape = _PIXEL_LAYOUTS[message.encoding]
    rows = get_image_rows(message, dtype.itemsize * max(pixel_shape, default=1))
    return rows.view(dtype).reshape(message.height, message.width, *pixel_shape)


def make_depth_message(stamp_ns: int, plane: Array, frame_id: str = OPTICAL_FRAME) -> Any:
    """Convert a depth plane. Invalid pixels are 0 in `plane` and NaN in the message (REP 118)."""
    pixels = np.where(plane > 0, plane, np.nan).astype(np.float32)
    return make_image_message(stamp_ns, pixels, frame_id)


def decode_depth_plane(message: Any) -> Array:
    plane = decode_image(message)
    return np.where(np.isfinite(plane) & (plane > 0), plane, np.float32(0))


def make_camera_info(
    stamp_ns: int, camera: PinholeCamera | CameraCalibration, frame_id: str = OPTICAL_FRAME
) -> Any:
    message = CameraInfo(
        header=make_header(stamp_ns, frame_id),
        k=camera.K.ravel(),
        r=np.eye(3).ravel(),
        p=np.c_[camera.K, np.zeros(3)].ravel(),
    )
    if isinstance(camera, PinholeCamera):
        message.width = camera.size
        message.height = camera.size
        message.distortion_model = "plumb_bob"
        message.d = [0.0] * 5
    else:
        message.width = int(camera.width)
        message.height = int(camera.height)
        message.distortion_model = camera.model
        message.d = camera.distortion.tolist()
    return message


def decode_pinhole_camera(camera_info: Any) -> PinholeCamera:
    K = camera_info.k.tolist()
    return PinholeCamera(K[0], K[2], K[5], camera_info.width)


def decode_calibration(camera_info: Any) -> CameraCalibration:
    """Invert make_camera_info. A driver's message needs ingest.messages.convert_camera_info."""
    return CameraCalibration(
        camera_info.width,
        camera_info.height,
        camera_info.k.reshape(3, 3),
        camera_info.distortion_model,
        np.array(camera_info.d),
    )


def _convert_to_ros_pose(transform: Array) -> tuple[list[float], Any]:
    """Return the translation and the Quaternion of a rigid transform, 10 times as fast as SciPy."""
    pose_vector = convert_pose_to_rotvec(transform).tolist()
    angle = math.hypot(*pose_vector[3:])
    x, y, z = (value * math.sin(angle / 2) / (angle or 1) for value in pose_vector[3:])
    return pose_vector[:3], Quaternion(x=x, y=y, z=z, w=math.cos(angle / 2))


def make_pose_message(transform: Array) -> Any:
    """Convert a rigid (4, 4) transform."""
    (x, y, z), rotation = _convert_to_ros_pose(transform)
    return Pose(position=Point(x=x, y=y, z=z), orientation=rotation)


def decode_pose(message: Any) -> Array:
    """Return the (4, 4) matrix of a Pose or Transform message."""
    is_transform = isinstance(message, Transform)
    position = message.translation if is_transform else message.position
    rotation = message.rotation if is_transform else message.orientation
    row = [position.x, position.y, position.z, rotation.x, rotation.y, rotation.z, rotation.w]
    return convert_tum_to_poses(np.array(row))


def make_transform_message(
    stamp_ns: int, parent_frame_id: str, child_frame_id: str, T_parent_child: Array
) -> Any:
    (x, y, z), rotation = _convert_to_ros_pose(T_parent_child)
    return TransformStamped(
        header=make_header(stamp_ns, parent_frame_id),
        child_frame_id=child_frame_id,
        transform=Transform(translation=Vector3(x=x, y=y, z=z), rotation=rotation),
    )


def make_pose_with_covariance(
    stamp_ns: int, frame_id: str, transform: Array, covariance: Array
) -> Any:
    """Convert a pose. `covariance` is (6, 6) along the axes of `frame_id`, translation first."""
    message = PoseWithCovarianceStamped(header=make_header(stamp_ns, frame_id))
    message.pose.pose = make_pose_message(transform)
    message.pose.covariance = covariance.ravel()
    return message


def make_point_cloud(stamp_ns: int, frame_id: str, **columns: Array) -> Any:
    """Convert (N,) columns: integers become uint32 fields, and the rest float32."""
    formats = {name: "<f4" if each.dtype.kind == "f" else "<u4" for name, each in columns.items()}
    records = np.empty(len(columns["x"]), list(formats.items()))
    fields = []
    for index, (name, column) in enumerate(columns.items()):
        records[name] = column
        datatype = _POINT_FIELD_TYPES[formats[name]]
        fields.append(PointField(name=name, offset=4 * index, datatype=datatype, count=1))
    message = PointCloud2(
        header=make_header(stamp_ns, frame_id),
        height=1,
        width=len(records),
        fields=fields,
        point_step=records.itemsize,
        row_step=records.nbytes,
        is_dense=True,
    )
    message.data.frombytes(records.tobytes())
    return message


def decode_point_cloud(message: Any) -> Array:
    """Invert make_point_cloud, as a structured array."""
    formats = {datatype: code for code, datatype in _POINT_FIELD_TYPES.items()}
    dtype = [(field.name, formats[field.datatype]) for field in message.fields]
    return np.frombuffer(message.data, dtype)
