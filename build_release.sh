#!/bin/sh
# Builds the sdist, and from it a wheel, into dist/. It needs Debian or Ubuntu, and
# `pip install auditwheel build patchelf wheel`. A Linux wheel needs the glibc of the system that built it.
# On x86-64, one of these asks for another platform's wheel:
#   win_amd64
#   linux_aarch64  which needs `apt install g++-aarch64-linux-gnu`
set -eu
cd "$(dirname "$0")"
case $* in
    "" | win_amd64) compiler=${CC:-cc} ;;
    linux_aarch64) compiler=aarch64-linux-gnu-gcc ;;
    *) echo "usage: $0 [win_amd64 | linux_aarch64]" >&2 && exit 2 ;;
esac
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

GGML_PY_TARGET=$* python3 -m build --outdir "$work"
mkdir -p dist
mv "$work"/*.tar.gz dist/
if [ "$*" = win_amd64 ]; then
    mv "$work"/*.whl dist/
    exit
fi

# ggml shares the system's OpenMP with oneDNN, so auditwheel must not give it a private one.
# This spare is loaded only on a system that has none.
python3 -m wheel unpack --dest "$work/unpacked" "$work"/*.whl
spare=$(echo "$work"/unpacked/*/ggml_py/lib)/spare
mkdir "$spare"
cp "$("$compiler" -print-file-name=libgomp.so.1)" "$spare/libgomp.so.1"
cat /usr/share/doc/libgomp1/copyright /usr/share/common-licenses/GPL-3 >"$spare/LICENSE.libgomp"
python3 -m wheel pack --dest-dir "$work" "$work"/unpacked/*

python3 -m auditwheel repair --exclude libvulkan.so.1 --exclude libgomp.so.1 --wheel-dir dist "$work"/*.whl
