#!/bin/sh
# Builds ggml, then runs lint, types and the tests on the CPU and on Vulkan.
#   --slow          also the long tests, which need PyTorch and download models
#   --hardware-gpu  test the machine's own GPU instead of lavapipe (must come first)
# Other arguments go to pytest.
set -eu
cd "$(dirname "$0")"

case " $* " in
    *" --slow "*) extras=dev,slow ;;
    *) extras=dev ;;
esac

./build_ggml.sh
[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/pip install --quiet --editable ".[$extras]"

if [ "${1:-}" = --hardware-gpu ]; then
    shift
else
    lavapipe=$(.venv/bin/python -m vendor.toolchain lavapipe)
    export VK_DRIVER_FILES="$lavapipe/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
    export GGML_VK_VISIBLE_DEVICES=0
    # The prefix brings the Vulkan loader, and the newer libstdc++ that lavapipe needs.
    export LD_LIBRARY_PATH="$lavapipe/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
fi

.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
exec .venv/bin/pytest "$@"
