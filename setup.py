"""Makes `pip install` build ggml, and marks the wheel as fit for this platform and any Python 3."""

import os
import subprocess
import sys

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


class BuildWithGgml(build_py):
    def run(self) -> None:
        if sys.platform != "linux":
            sys.exit("ggml_py builds only on Linux; for Windows, `./build_release.sh win_amd64` makes a wheel there")
        subprocess.run([sys.executable, "-m", "vendor.build"], check=True)
        super().run()


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", os.environ.get("GGML_PY_TARGET") or super().get_tag()[2]


setup(distclass=NativeDistribution, cmdclass={"build_py": BuildWithGgml, "bdist_wheel": AnyPythonWheel})
