"""Builds csrc/ into one plain C library, which serves every version of Python and PyTorch.

Every source is compiled once per instruction set, and gradvalve.kernels.cpu picks one at run time.
"""

import os
import platform
import runpy
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError, ExecError

SOURCES = sorted(Path("csrc").glob("*.cpp"))
HEADERS = sorted(Path("csrc").glob("*.h"))
PROBE = Path("csrc/probe.cpp")
OWN_FLAGS = {"tape.cpp": ["-fexceptions"]}  # It calls Inductor's kernels, which may throw.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-fvisibility=hidden", "-fno-math-errno"]
# -Werror=switch refuses an operation or a cell that the table names and a kernel has no case for.
MACROS = runpy.run_path("src/gradvalve/kernels/table.py")["cpp_macros"]()
FLAGS += ["-ffp-contract=fast", "-fno-exceptions", "-fno-rtti", "-Werror=switch", *MACROS]
LIBGOMP = "-l:libgomp.so.1"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

# Narrowest first: of several copies of one inline function, the linker keeps the first.
INSTRUCTION_SETS = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"]


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # The extra dot keeps tools that walk a package from taking it for a Python module.
        return os.path.join(*fullname.split(".")) + ".lib.so"

    def build_extension(self, extension: Extension) -> None:
        if self.compiler.compiler_type != "unix":
            raise CompileError("the C++ kernels need GCC or Clang")
        self.compiler.force = True
        compile_flags, link_flags = list(FLAGS), []
        if self.has_libgomp():
            compile_flags.append("-DGV_LIBGOMP")
            link_flags.append(LIBGOMP)
        if os.environ.get("GRADVALVE_SANITIZE"):
            compile_flags += [*SANITIZE, "-O1", "-g1"]
            link_flags += SANITIZE
        sources = [path.read_bytes() for path in sorted(SOURCES + HEADERS)]
        checksum = zlib.crc32(b"".join([*sources, str(MACROS).encode()]))
        jobs = [(PROBE, [*compile_flags, f"-DGV_CHECKSUM={checksum}u"])]
        for name, flags in INSTRUCTION_SETS.items():
            jobs += [
                (path, [*compile_flags, *flags, *OWN_FLAGS.get(path.name, ()), f"-DGV_ISA={name}"])
                for path in SOURCES
                if path != PROBE
            ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda job: self.compile_if_stale(*job), jobs))
        library = self.get_ext_fullpath(extension.name)
        self.compiler.link_shared_object(objects, library, extra_postargs=link_flags, target_lang="c++")

    def compile_if_stale(self, source: Path, flags: list[str]) -> str:
        command = " ".join(self.compiler.compiler_so + flags)
        folder = os.path.join(self.build_temp, f"{zlib.crc32(command.encode()):08x}")
        (target,) = self.compiler.object_filenames([str(source)], output_dir=folder)
        newest = max(path.stat().st_mtime for path in [source, *HEADERS])
        if self.force or not os.path.exists(target) or os.path.getmtime(target) <= newest:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            self.compiler.compile([str(source)], output_dir=folder, extra_postargs=flags)
        return target

    def has_libgomp(self) -> bool:
        # Elsewhere a second OpenMP runtime beside PyTorch's own would abort the process.
        if platform.system() != "Linux":
            return False
        try:
            self.compiler.link_shared_object([], "trial.so", self.build_temp, extra_postargs=[LIBGOMP])
        except (CCompilerError, ExecError):
            self.warn("libgomp is missing: the C++ kernels will run on one thread")
            return False
        return True


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("gradvalve.kernels.cpu.native", [p.as_posix() for p in SOURCES], optional=True)],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForEveryPython},
)
