#!/bin/sh
# Builds .venv with the interpreter of .python-version and the versions of requirements.lock.
set -eu
cd "$(dirname "$0")/.."
root=$PWD

# Outside the checkout, since a pyenv shim fails on a .python-version that is not installed.
run_system_python() { (cd / && "${PYTHON:-python3}" "$@"); }

list_missing_packages() {
    command -v c++ >/dev/null || echo build-essential
    command -v uv >/dev/null || run_system_python -c 'import ensurepip' 2>/dev/null || echo python3-venv
    libraries=$(PATH="$PATH:/sbin" ldconfig -p)
    # Open3D links these.
    for pair in libEGL.so.1:libegl1 libGL.so.1:libgl1 libX11.so.6:libx11-6 \
        libusb-1.0.so.0:libusb-1.0-0 libgomp.so.1:libgomp1 libidn2.so.0:libidn2-0; do
        case $libraries in *"${pair%:*} "*) ;; *) echo "${pair#*:}" ;; esac
    done
}

missing=$(list_missing_packages | xargs)
if [ -n "$missing" ]; then
    echo "Missing system packages: $missing. On Debian or Ubuntu: sudo apt-get install $missing" >&2
    # Root, as in a container, has nobody to ask.
    [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || exit 2
    apt-get update -qq
    # shellcheck disable=SC2086
    apt-get install -y -qq --no-install-recommends $missing >/dev/null
    [ -z "$(list_missing_packages)" ] || exit 2
fi

if ! uv=$(command -v uv); then
    uv=$root/.uv/bin/uv
    [ -x "$uv" ] || { run_system_python -m venv "$root/.uv" && .uv/bin/pip install --quiet uv; }
fi

# A sourced ROS 2 binds its own interpreter, and replaces the ROS wheels.
if ros_python=$(run_system_python -c 'import rclpy, sys; print(sys.executable)' 2>/dev/null) &&
    [ -n "${ROS_DISTRO:-}" ]; then
    "$uv" venv --quiet --clear --seed --system-site-packages --python "$ros_python" .venv
    extras=view,test,lint
else
    "$uv" venv --quiet --clear --seed --python "$(cat .python-version)" .venv
    extras=view,test,lint,ros
fi

install_packages() { "$uv" pip install --quiet --python .venv --constraint requirements.lock "$@"; }

# PyPI's torch links 4 GB of CUDA libraries, which a machine without an NVIDIA GPU never uses.
if ! nvidia-smi >/dev/null 2>&1; then
    UV_HTTP_RETRIES=0 install_packages --torch-backend cpu torch 2>/dev/null ||
        echo "The CPU build of torch is unreachable; installing its default build." >&2
fi
echo "Installing the libraries, and compiling the kernels. This takes a few minutes." >&2
install_packages --compile-bytecode --editable ".[$extras]"
.venv/bin/endo-nav env >/dev/null
.venv/bin/python -m endo_nav.pipeline.warm_up
