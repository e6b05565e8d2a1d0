#!/bin/sh
# Builds another platform's wheel, installs it in that platform's Python, and tests it. It needs x86-64 Debian 12.
#   win_amd64      under Wine: the test suite, on the CPU and on lavapipe
#   linux_aarch64  under qemu: the operators and three models, on the CPU
# Other arguments go to pytest, in place of that choice of tests.
set -eu
cd "$(dirname "$0")"
checkout=$PWD platform=${1:-}
case $platform in
    win_amd64) tags="--platform win_amd64" tests=tests ;;
    linux_aarch64)
        tags="--platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64"
        tests="-k cpu tests/operators tests/models/test_small_models.py"
        ;;
    *) echo "usage: $0 win_amd64 | linux_aarch64 [pytest's arguments]" >&2 && exit 2 ;;
esac
shift
# shellcheck disable=SC2086
[ $# -gt 0 ] || set -- $tests

[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/pip install --quiet auditwheel build patchelf "py-rattler>=0.30" wheel
rm -f dist/*_"${platform#*_}".whl
PATH="$checkout/.venv/bin:$PATH" ./build_release.sh "$platform"
wheel=$(echo "$checkout"/dist/*_"${platform#*_}".whl)

folder=build/$platform
rm -rf "$folder"
.venv/bin/python -m vendor.emulators "$platform" "$folder"
# This machine's pip is much faster, but leaves out what is only needed on Windows.
# shellcheck disable=SC2086
.venv/bin/pip install --quiet --no-compile --only-binary :all: --python-version 3.12 $tags \
    --platform "$(basename "${wheel##*-}" .whl)" --target "$folder/packages" \
    "${wheel}[test]" colorama filelock platformdirs psutil

# The tests run without the package's source beside them.
mkdir "$folder/checkout"
cp -R README.md benchmarks docs examples pyproject.toml tests "$wheel" "$folder/checkout"
cd "$folder/checkout"
../python -m pip install --quiet --no-index --no-compile --force-reinstall --no-deps ./*.whl # with its launcher
../python -m pytest "$@"
