#!/bin/sh
# Builds another platform's wheel, installs it in that platform's Python, and tests it. It needs x86-64 Debian 12.
#   win_amd64      under Wine: the test suite, on the CPU and on lavapipe
#   linux_aarch64  under qemu: the operators and three models, on the CPU
# Other arguments go to pytest, in place of that choice of tests.
set -eu
cd "$(dirname "$0")"
checkout=$PWD platform=${1:-} zoo=${GGML_PY_ZOO:-$HOME/.cache/ggml_py/zoo}
case $platform in
    win_amd64)
        tags=--platform=win_amd64
        # pip judges a dependency's conditions by this machine.
        also="colorama filelock psutil"
        export GGML_PY_ZOO="Z:$zoo"
        tests=tests
        ;;
    linux_aarch64)
        tags="$(seq -f --platform=manylinux_2_%g_aarch64 17 36) --platform=manylinux2014_aarch64"
        also=
        tests="tests/operators tests/core/test_narrow_types.py tests/models/test_zoo.py tests/test_system.py"
        ;;
    *) echo "usage: $0 win_amd64 | linux_aarch64 [pytest's arguments]" >&2 && exit 2 ;;
esac
shift
# shellcheck disable=SC2086
[ $# -gt 0 ] || set -- $tests

[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/pip install --quiet auditwheel build huggingface_hub numpy patchelf "py-rattler>=0.30" wheel
rm -f dist/*_"${platform#*_}".whl
PATH="$checkout/.venv/bin:$PATH" ./build_release.sh "$platform"
wheel=$(echo "$checkout"/dist/*_"${platform#*_}".whl)

# This machine's Python is much faster at fetching and installing.
GGML_PY_ZOO=$zoo .venv/bin/python -m benchmarks.zoo minilm silero-vad yolov8n
# Outside the checkout, where setuptools would follow Wine's link to the root folder.
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
.venv/bin/python -m vendor.emulators "$platform" "$folder"
# shellcheck disable=SC2086
.venv/bin/pip install --quiet --no-compile --only-binary :all: --python-version 3.12 $tags --upgrade \
    --target "$folder/packages" "${wheel}[test]" $also

# A copy of the checkout, with the wheel's package in place of the source.
mkdir "$folder/checkout"
git ls-files --cached --others --exclude-standard ':!ggml_py' | tar -cT - | tar -xC "$folder/checkout"
cd "$folder/checkout"
ln -s ../packages/ggml_py .
../python -m pytest "$@"
