#!/bin/sh
# Builds the sdist, and from it the manylinux wheel, into dist/. It needs Debian or Ubuntu, and
# `pip install auditwheel build patchelf wheel`. The wheel needs the glibc of the system that built it.
set -eu
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python3 -m build --outdir "$work"

# ggml shares the system's OpenMP with oneDNN, so auditwheel must not give it a private one.
# This spare is loaded only on a system that has none.
python3 -m wheel unpack --dest "$work/unpacked" "$work"/*.whl
spare=$(echo "$work"/unpacked/*/ggml_py/lib)/spare
mkdir "$spare"
cp "$("${CC:-cc}" -print-file-name=libgomp.so.1)" "$spare/libgomp.so.1"
cat /usr/share/doc/libgomp1/copyright /usr/share/common-licenses/GPL-3 >"$spare/LICENSE.libgomp"
python3 -m wheel pack --dest-dir "$work" "$work"/unpacked/*

python3 -m auditwheel repair --exclude libvulkan.so.1 --exclude libgomp.so.1 --wheel-dir dist "$work"/*.whl
mv "$work"/*.tar.gz dist/
