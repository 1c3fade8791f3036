from glob import glob

from setuptools import find_packages, setup

# Enough of ROS 2 Jazzy to run the nodes and to generate tf2_msgs.
ROS_PACKAGES = """
    rclpy[fastrtps] common-interfaces rosidl-default-generators rosidl-core-generators
    ament-package python-cmake-module ament-cmake ament-cmake-include-directories
    ament-cmake-ros ament-cmake-gmock ament-cmake-gtest ament-cmake-pytest
"""

setup(
    name="endo_nav",
    version="0.1.0",
    description="Real-time navigation for endoscopic surgery, from a plain monocular endoscope",
    license="Apache-2.0",
    python_requires=">=3.12",  # a stock ROS 2 Jazzy binds 3.12
    packages=find_packages(include=["endo_nav", "endo_nav.*"]),
    package_data={"endo_nav": ["py.typed", "weights/*", "nodes/bringup/*.xml"]},
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/endo_nav"]),
        ("share/endo_nav", ["package.xml"]),
        *(
            (f"share/endo_nav/{directory}", glob(f"{directory}/*.*"))
            for directory in ("launch", "config", "rviz")
        ),
    ],
    install_requires=[
        "av>=19",
        "charset-normalizer>=3",
        "mcap>=1.2",
        "nibabel>=5",
        "numba>=0.62",
        "numpy>=2",
        "onnxruntime>=1.18",
        "open3d-cpu>=0.20",
        "opencv-python-headless>=5",
        "pillow>=10",
        "plotly>=6",
        "psutil>=5.9",
        "pydantic>=2.7",
        "pydicom>=3",
        "pyigtl>=0.3",
        "python-gdcm>=3",
        "rich>=13",
        "rosbags>=0.11",
        "ruamel.yaml>=0.18",
        "safetensors>=0.4",
        "scikit-image>=0.22",
        "scipy>=1.11",
        "setproctitle>=1.3",
        "SimpleITK>=2.3",
        "threadpoolctl>=3.5",
        "torch>=2.16",
        "trimesh>=4.4",
        "typer>=0.15",
        "zstandard>=0.22",
    ],
    extras_require={
        "ros": [*(f"ros-jazzy-{name}" for name in ROS_PACKAGES.split()), "catkin_pkg", "cmake"],
        "view": ["rerun-sdk>=0.26"],
        "test": ["pytest", "hypothesis", "onnx"],
        "lint": ["ruff", "mypy", "import-linter"],
        "bench": ["matplotlib", "pycolmap"],
    },
    entry_points={"console_scripts": ["endo-nav = endo_nav.cli.main:main"]},
)
