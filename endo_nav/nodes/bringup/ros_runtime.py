"""Checks for ROS 2, and generation of tf2_msgs, the one message package that its wheels lack."""

import fcntl
import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from endo_nav.runtime.errors import EndoNavError

_BUILD_TOOLS = ("cc", "c++", "make", "cmake")
_TF2_MSGS_SOURCES = {
    "msg/TFMessage.msg": "geometry_msgs/TransformStamped[] transforms\n",
    "package.xml": """<package format="3">
  <name>tf2_msgs</name><version>0.0.0</version><description>TFMessage alone</description>
  <maintainer email="endo_nav@example.invalid">endo_nav</maintainer><license>Apache-2.0</license>
  <member_of_group>rosidl_interface_packages</member_of_group>
  <export><build_type>ament_cmake</build_type></export>
</package>
""",
    "CMakeLists.txt": """cmake_minimum_required(VERSION 3.21)
project(tf2_msgs)
foreach(dependency ament_cmake rosidl_default_generators geometry_msgs)
  find_package(${dependency} REQUIRED)
endforeach()
# The wheels export include directories that do not exist.
set_target_properties(
  geometry_msgs::geometry_msgs__rosidl_generator_py std_msgs::std_msgs__rosidl_generator_py
  builtin_interfaces::builtin_interfaces__rosidl_generator_py
  PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "")
rosidl_generate_interfaces(tf2_msgs msg/TFMessage.msg DEPENDENCIES geometry_msgs)
ament_package()
""",
}


def _is_importable(package: str) -> bool:
    importlib.invalidate_caches()
    return importlib.util.find_spec(package) is not None


def _build_tf2_msgs() -> None:
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    missing_tools = [tool for tool in _BUILD_TOOLS if not shutil.which(tool, path=search_path)]
    if missing_tools:
        raise EndoNavError(
            f"generating tf2_msgs needs {', '.join(missing_tools)}: install build-essential"
        )
    configure_arguments = [
        "-S.",
        "-Bbuild",
        "-DBUILD_TESTING=OFF",
        f"-DCMAKE_PREFIX_PATH={sys.prefix}",
        f"-DCMAKE_INSTALL_PREFIX={sys.prefix}",
        f"-DPython3_EXECUTABLE={sys.executable}",
    ]
    with tempfile.TemporaryDirectory() as directory:
        for name, text in _TF2_MSGS_SOURCES.items():
            source_path = Path(directory, name)
            source_path.parent.mkdir(exist_ok=True)
            source_path.write_text(text)
        for arguments in (configure_arguments, ["--build", "build", "-j2"], ["--install", "build"]):
            process = subprocess.run(
                ["cmake", *arguments],
                cwd=directory,
                env=os.environ | {"PATH": search_path},
                capture_output=True,
                text=True,
                check=False,
            )
            if process.returncode:
                error_tail = " ".join(process.stderr.split())[-400:]
                raise EndoNavError(f"generating tf2_msgs failed: {error_tail}")


def require_ros() -> None:
    """Raise EndoNavError without rclpy, and generate tf2_msgs if it is absent."""
    if not _is_importable("rclpy"):
        raise EndoNavError(
            "the nodes need ROS 2: source a ROS 2 Jazzy setup file, "
            "or install endo_nav with its [ros] extra"
        )
    lock_descriptor = os.open(sys.prefix, os.O_RDONLY)  # concurrent nodes must not all build it
    try:
        fcntl.flock(lock_descriptor, fcntl.LOCK_EX)
        if not _is_importable("tf2_msgs"):
            print("Generating tf2_msgs, once.", file=sys.stderr)
            _build_tf2_msgs()
    finally:
        os.close(lock_descriptor)
