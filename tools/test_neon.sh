#!/usr/bin/env bash
# Run the kernel tests on the NEON tier, under emulation, on Debian for x86-64.
#
#     apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
#     bash tools/test_neon.sh [PYTEST_ARGUMENT...]
#
# Debian's arm64 Python and the dependencies' AArch64 wheels are unpacked into build/neon, and
# aedfast is cross-compiled for them. Nothing is installed on the system.
set -euo pipefail
cd "$(dirname "$0")/.."
neon=$PWD/build/neon
root=$neon/root site=$neon/site python=$neon/python
mkdir -p "$neon"

unpack_python() {
    mkdir -p "$neon"/apt/{lists,archives}/partial
    : >"$neon/apt/status"
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State="$neon/apt" -o Dir::State::status="$neon/apt/status" -o Dir::Cache="$neon/apt")
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends \
        python3 libpython3-dev libgomp1 libstdc++6
    for package in "$neon"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
    # -0 makes this script sys.executable, so that tests can start Python again.
    cat >"$python" <<END
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -E PYTHONHOME="$root/usr" -E PYTHONPATH="$site" \\
    -0 "$python" "$root/usr/bin/python3" "\$@"
END
    chmod +x "$python"
}

fetch_wheels() {
    python3 -m venv "$neon/tools"
    "$neon/tools/bin/pip" install -q meson ninja Cython uv
    "$neon/tools/bin/uv" pip install -q --python "$neon/tools/bin/python" --target "$site" \
        --python-version "$version" --python-platform aarch64-manylinux_2_34 \
        -r pyproject.toml hypothesis librosa pytest
}

[ -x "$python" ] || unpack_python
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
[ -d "$site/numpy" ] || fetch_wheels

cat >"$neon/cross.ini" <<END
[binaries]
c = ['$PWD/tools/quick_cc.sh', 'aarch64-linux-gnu-gcc']
ar = 'aarch64-linux-gnu-ar'
strip = 'aarch64-linux-gnu-strip'
cython = '$neon/tools/bin/cython'
python = '$python'
[built-in options]
c_args = ['-idirafter', '$root/usr/include']
[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
END
PATH=$neon/tools/bin:$PATH
meson setup --reconfigure "$neon/objects" --cross-file "$neon/cross.ini" \
    -Dwerror=true -Dopenmp=enabled -Dpython.platlibdir="$site" -Dpython.bytecompile=-1
rm -rf "$site/aedfast"
meson install --quiet -C "$neon/objects"

# Collecting the other files would import every optional library. Under emulation, Numba takes many
# minutes to compile librosa's helpers, so the tests that need them are deselected.
mapfile -t files < <(grep -rl --include='test_*.py' mark.kernel tests | sort)
exec "$python" -m pytest -p no:cacheprovider -m kernel -k "not librosa" "${files[@]}" "$@"
