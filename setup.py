"""Builds fsconv._C with CMake. The build does not need torch."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        # --fresh: a cache would name the tools of an earlier, deleted build environment.
        subprocess.run(["cmake", "--fresh", "-S", ".", "-B", self.build_temp, *definitions], check=True)
        subprocess.run(["cmake", "--build", self.build_temp, "-j", str(os.cpu_count() or 1)], check=True)


setup(
    packages=sorted({*find_packages(include=["fsconv", "fsconv.*"]), "fsconv.kernels"}),
    package_dir={"fsconv": "fsconv", "fsconv.kernels": "kernels"},
    ext_modules=[Extension("fsconv._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
