name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: pip install auditwheel build patchelf wheel
      - run: ./build_release.sh
      - name: The wheel is at most 45 MB
        run: test "$(stat -c %s dist/*.whl)" -le 45000000
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/

  try-without-vulkan-or-openmp:
    needs: build
    runs-on: ubuntu-latest
    container: python:3.11-slim-bookworm
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist/
      - run: pip install "$(echo dist/*.whl)[examples]"
      - run: ggml-py devices && python examples/rank_sentences.py
