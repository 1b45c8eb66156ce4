"""Builds, checks and races specdec on a CUDA machine that has no network. docs/hardware.md gives the steps.

It runs on that machine's own Python, 3.10 or later, with the standard library alone. specdec runs on the packed one.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
PART_BYTES = 15 << 20  # Archives travel in parts, because rented machines often limit a transfer's size.
OUT_OF_TIME = 124  # As `timeout` exits.

SOURCES = re.compile(
    r"llama_cpp/.*\.py|vendor/llama\.cpp/"
    r"(CMakeLists\.txt|LICENSE|(cmake|common|include|licenses|scripts|src|tools|vendor)/.*|ui/apps/chat/[^/]*"
    r"|ggml/(?!src/ggml-(?!cpu/|cuda/|rpc/)[^/]*/).*)"
)
CMAKE_OPTIONS = (
    "CMAKE_BUILD_TYPE=Release BUILD_SHARED_LIBS=ON CMAKE_BUILD_RPATH_USE_ORIGIN=ON GGML_RPC=ON GGML_CUDA_NCCL=OFF "
    "GGML_NATIVE=OFF LLAMA_OPENSSL=OFF LLAMA_USE_PREBUILT_UI=OFF LLAMA_BUILD_APP=OFF LLAMA_BUILD_EXAMPLES=OFF "
    "LLAMA_BUILD_TESTS=OFF"
)
TEST_PACKAGES = ("pyte", "pytest", "pytest-xdist")
NOT_PACKED = (
    "__pycache__",
    "site-packages",
    "test",
    "tests",
    "idlelib",
    "ensurepip",
    "config-*",
    "*tkinter*",
    "hf_xet",
)


def run(*command: object, **options: object) -> None:
    words = list(map(str, command))
    print("+", shlex.join(words), flush=True)
    subprocess.run(words, check=True, **options)


def export(folder: Path, destination: Path) -> None:
    """Writes the folder as NAME.1of3, NAME.2of3 and so on."""
    destination.mkdir(parents=True, exist_ok=True)
    command = ["tar", "-c", "-I", "xz -T0", "-C", folder.parent, folder.name]
    archive = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    starts = range(0, len(archive), PART_BYTES)
    for stale in destination.glob(f"{folder.name}.*of*"):
        stale.unlink()
    for number, start in enumerate(starts, 1):
        (destination / f"{folder.name}.{number}of{len(starts)}").write_bytes(archive[start : start + PART_BYTES])
    print(f"{folder.name}: {len(archive) / 2**20:.1f} MiB in {destination}", flush=True)


def unpack(bundle: Path, work: Path) -> None:
    """Gathers the parts that have arrived, and unpacks each archive that is whole."""
    arrived = work / "parts"
    arrived.mkdir(parents=True, exist_ok=True)
    for part in bundle.rglob("*.*of*"):
        shutil.copyfile(part, arrived / part.name)
    for first in arrived.glob("*.1of*"):
        count = int(first.suffix.removeprefix(".1of"))
        parts = [first.with_suffix(f".{number}of{count}") for number in range(1, count + 1)]
        if all(part.exists() for part in parts) and not (work / first.stem).exists():
            with tempfile.TemporaryDirectory(dir=work) as unfinished:
                run("tar", "-xm", "-I", "xz -T0", "-C", unfinished, input=b"".join(map(Path.read_bytes, parts)))
                Path(unfinished, first.stem).rename(work / first.stem)


class Steps:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._work: Path = options.work
        self._out: Path = options.out

    def pack_sources(self) -> None:
        """With a network: the binding, and what llama.cpp needs for CPU, CUDA and RPC."""
        download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", self._work]
        run(sys.executable, "-m", "pip", *download, *(name for name in _dependencies() if name.startswith("llama")))
        with tarfile.open(next(self._work.glob("llama_cpp_python-*.tar.gz"))) as sdist:
            for member in sdist:
                member.name = member.name.partition("/")[2]
                if SOURCES.fullmatch(member.name):
                    sdist.extract(member, self._work / "sources", filter="data")
        export(self._work / "sources", self._options.bundle)

    def pack_python(self) -> None:
        """With a network: this interpreter, which must be relocatable (conda's and uv's are), and every package."""
        own, packed = Path(sys.base_prefix).resolve(), self._work / "python"
        library = Path("lib", "python{}.{}".format(*sys.version_info))
        shutil.rmtree(packed, ignore_errors=True)
        shutil.copytree(own / library, packed / library, ignore=shutil.ignore_patterns(*NOT_PACKED))
        (packed / "bin").mkdir()
        shutil.copy(Path(sys.executable).resolve(), packed / "bin" / "python")
        linked = [Path(sys.executable).resolve(), *(own / library / "lib-dynload").glob("_[!t]*.so")]
        needed = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
        for path in map(Path, set(re.findall(r"=> (/\S+)", needed))):
            if path.resolve().is_relative_to(own):
                shutil.copy(path, packed / "lib")
        run("strip", packed / "bin" / "python", *packed.rglob("*.so*"))
        packages = [name for name in _dependencies() if not name.startswith("llama")]
        install = ["install", "--quiet", "--no-compile", "--target", self._work / "packages"]
        run(sys.executable, "-m", "pip", *install, *packages, "diskcache", *TEST_PACKAGES)
        ignore = shutil.ignore_patterns(*NOT_PACKED)
        shutil.copytree(self._work / "packages", packed / library / "site-packages", ignore=ignore)
        shutil.rmtree(self._work / "packages")
        export(packed, self._options.bundle)

    def build(self) -> None:
        """Leaves `built` in --out. A later machine that is given it skips this step."""
        built, tree = self._work / "built", self._work / "cmake"
        if built.exists():
            return
        sources = self._need("sources", "pack-sources")
        cuda = [] if self._options.cpu else ["GGML_CUDA=ON", "CMAKE_CUDA_ARCHITECTURES=native"]
        if not (tree / "build.ninja").exists():
            defines = [f"-D{option}" for option in (*CMAKE_OPTIONS.split(), *cuda)]
            run("cmake", "-G", "Ninja", "--log-level=WARNING", "-S", sources / "vendor/llama.cpp", "-B", tree, *defines)
        run("timeout", self._options.seconds, "ninja", "-C", tree, "llama-server", "ggml-rpc-server")
        unfinished = self._work / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        shutil.copytree(sources / "llama_cpp", unfinished / "llama_cpp")
        shutil.copytree(tree / "bin", unfinished / "llama_cpp/lib", symlinks=True)
        run("strip", *(path for path in (unfinished / "llama_cpp/lib").iterdir() if not path.is_symlink()))
        export(unfinished.rename(built), self._out)

    def check(self) -> None:
        self._python("-m", "specdec_cli", "check", *self._models(), log="check.txt")

    def test(self) -> None:
        self._python("-m", "pytest", "-q", "-n", 4, "-p", "no:cacheprovider", "tests/test_devices.py", log="tests.txt")

    def race(self) -> None:
        """Beside llama-server's plain decoding, its default drafting, and each fixed length that may be its best."""
        settings = [
            f"--spec-type draft-simple --spec-draft-n-max {length} --spec-draft-p-min 0" for length in (2, 4, 7)
        ]
        flags = ["--llama-server", self._work / "built/llama_cpp/lib/llama-server", "--time", self._options.seconds]
        flags += [
            "-ngl",
            -1,
            "--strategies",
            "auto",
            "--repeats",
            1,
            "-n",
            192,
            "--temp",
            self._options.temp,
            "--markdown",
        ]
        flags += [f"--server-args={setting}" for setting in settings]
        log = f"race-{self._options.size}-{self._options.temp}.md"
        self._python("-m", "specdec_cli", "bench", *self._models(), *flags, log=log)

    def profile(self) -> None:
        """One answer's figures, and the share of its time that went to anything but passes."""
        flags = ["--json", "-n", 512, "--temp", self._options.temp, "Hello"]
        self._python("-m", "specdec_cli", "generate", "-q", *self._models(), *flags, log="answer.json")
        stats = json.loads((self._out / "answer.json").read_text())["stats"]
        print(f"Outside passes: {1 - stats['model_seconds'] / stats['decode_seconds']:.1%} of the time.")

    def _models(self) -> list[object]:
        folder = self._work / "models" / self._options.size
        if not (folder / "target.gguf").exists():
            self._python("-m", "tools.generated_models", self._options.size, folder)
        return ["-m", folder / "target.gguf", "-md", folder / "draft.gguf"]

    def _python(self, *arguments: object, log: str = "") -> None:
        python, built = self._need("python", "pack-python") / "bin/python", self._need("built", "build")
        variables = {"PYTHONPATH": f"{PROJECT}:{built}", "XDG_CACHE_HOME": str(self._work / "cache")}
        self._out.mkdir(parents=True, exist_ok=True)
        logged = f'"$@" | tee {shlex.quote(str(self._out / log))}' if log else '"$@"'
        run("bash", "-o", "pipefail", "-c", logged, "-", python, *arguments, cwd=PROJECT, env=os.environ | variables)

    def _need(self, name: str, step: str) -> Path:
        if not (self._work / name).exists():
            sys.exit(f"Parts of `{name}` are missing from {self._options.bundle}. The step `{step}` makes them.")
        return self._work / name


def _dependencies() -> Sequence[str]:
    import tomllib  # Only where things are packed: Python 3.10 lacks it.

    return tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]


def main() -> None:
    def absolute(text: str) -> Path:
        return Path(text).absolute()

    names = [name.replace("_", "-") for name in vars(Steps) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="+", choices=["unpack", *names])
    parser.add_argument("--bundle", type=absolute, default=PROJECT / "build/gpu", help="the parts of the archives")
    parser.add_argument("--work", type=absolute, default=Path.home() / ".cache/specdec-gpu", help="kept between steps")
    parser.add_argument("--out", type=absolute, default=PROJECT / "build/gpu", help="the results")
    parser.add_argument("--seconds", type=int, default=480, help="for compiling, and for a race")
    parser.add_argument("--size", default="14b", help="of the generated target: small, 8b, 14b or 32b")
    parser.add_argument("--temp", type=float, default=0)
    parser.add_argument("--cpu", action="store_true", help="build without CUDA, as a rehearsal")
    options = parser.parse_args()
    try:
        unpack(options.bundle, options.work)
        for step in options.steps:
            if step != "unpack":
                getattr(Steps(options), step.replace("-", "_"))()
    except subprocess.CalledProcessError as error:
        sys.exit("Out of time. Run it again to go on." if error.returncode == OUT_OF_TIME else error.returncode)


if __name__ == "__main__":
    main()
