#!/bin/sh
# Builds ggml, then runs lint, types and the tests on the CPU and on Vulkan.
#   --slow          also the long tests, which need PyTorch and download models
#   --kernels ggml  with ggml's own operators in place of the default kernels
# One of these may come first:
#   --hardware-gpu  test the machine's own GPU instead of lavapipe
#   --sanitize      with ggml, the patches and the shim under AddressSanitizer
#   --validate      under Vulkan's validation layer
# Other arguments go to pytest.
set -eu
cd "$(dirname "$0")"

mode=
case "${1:-}" in
    --hardware-gpu | --sanitize | --validate) mode=$1 && shift ;;
esac
case " $* " in
    *" --slow "*) extras=dev,slow ;;
    *) extras=dev ;;
esac

./build_ggml.sh
[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/pip install --quiet --editable ".[$extras]"

.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy

use_lavapipe_from() {
    prefix=$(.venv/bin/python -m vendor.toolchain "$1")
    export VK_DRIVER_FILES="$prefix/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
    export GGML_VK_VISIBLE_DEVICES=0
    # The prefix brings the Vulkan loader, and the newer libstdc++ that lavapipe needs.
    export LD_LIBRARY_PATH="$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
}

case $mode in
    --hardware-gpu) ;;
    --validate)
        use_lavapipe_from validation
        export VK_ADD_LAYER_PATH="$prefix/share/vulkan/explicit_layer.d" VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
        export VK_KHRONOS_VALIDATION_ENABLE_MESSAGE_LIMIT=false
        ;;
    --sanitize)
        ./build_ggml.sh --sanitize
        trap 'env -u LD_PRELOAD ./build_ggml.sh' EXIT
        use_lavapipe_from lavapipe
        # Python is not built for leak checks. The sanitizer must find libstdc++ loaded, to intercept exceptions.
        export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
        export LD_PRELOAD="$("${CC:-cc}" -print-file-name=libasan.so) libstdc++.so.6"
        set -- --capture=sys "$@" # or the report would die with the process
        ;;
    *) use_lavapipe_from lavapipe ;;
esac

if [ -n "$mode$*" ]; then
    .venv/bin/pytest "$@"
    exit
fi

# lavapipe also takes a real GPU's paths. Those kernels are slow to compile, so that runs beside the other tests,
# and leaves out the two networks that have dozens. Some folders of tests follow it, to share out the time.
beside="tests/compiler tests/faults tests/other_gpus"
mkdir -p build
(
    GGML_PY_GPU_PROFILE=hardware .venv/bin/pytest -q -k "gpu and not squeezenet and not yolov8n" \
        tests/operators tests/models || failed=$?
    .venv/bin/pytest -q $beside && exit "${failed:-0}"
) >build/beside.log 2>&1 &
trap 'pkill -P $!; kill $!; exit 130' INT TERM # a background job ignores Ctrl-C
status=0
.venv/bin/pytest $(printf ' --ignore %s' $beside) || status=$?
wait $! || status=$?
echo "With GGML_PY_GPU_PROFILE=hardware, and then $beside:"
cat build/beside.log
exit $status
