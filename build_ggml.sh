#!/bin/sh
# Builds ggml with its CPU and Vulkan back ends into ggml_py/lib/. See docs/building.md.
#   --sanitize  with AddressSanitizer, for ./run_tests.sh --sanitize
set -eu
cd "$(dirname "$0")"

# py-rattler installs the rest of the toolchain. It gets an environment of its own, beside the build's cache.
bootstrap="${XDG_CACHE_HOME:-$HOME/.cache}/ggml_py/bootstrap"
if ! "$bootstrap/bin/python" -c "import rattler" 2>/dev/null; then
    python3 -m venv --clear "$bootstrap"
    "$bootstrap/bin/pip" install --quiet "py-rattler>=0.30"
fi
exec "$bootstrap/bin/python" -m vendor.build "$@"
