"""Install a real Triton Inference Server, without Docker, and start it on loopback.

    python scripts/tritonserver.py REPOSITORY [--http-port N] [any other tritonserver option]

Run it with the Python that has llmc. Without REPOSITORY it only installs.
"""

import argparse
import os
import resource
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import llmc
from llmc.base.errors import LlmcError
from llmc.base.staging import staged_folder
from llmc.serving.triton.settings import STACK_KIB

SERVER = "nvidia-pytriton==0.7.0"  # NVIDIA's wheel that holds tritonserver 2.51 and its Python backend
NUMPY = ["numpy==1.26.4", "ml_dtypes==0.5.3"]  # under numpy 2 that backend loads, and then returns garbage
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
HOME = Path(__file__).resolve().parents[1] / ".cache" / f"tritonserver-2.51-python{PYTHON}"
BUNDLE = Path("wheel/pytriton/tritonserver")


class AlreadyInstalled(Exception):
    pass


def keep_installed(folder: Path) -> None:
    raise AlreadyInstalled


def pip_install(target: Path, *requirements: str) -> None:
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--disable-pip-version-check",
        "--no-deps",
    ]
    done = subprocess.run([*command, "--target", target, *requirements], stdout=sys.stderr, check=False)
    if done.returncode:
        raise LlmcError(f"pip could not install {' '.join(requirements)}; its message is above.")


def install() -> None:
    """The server, and a Python for its models that sees numpy 1 first and the caller's packages after it."""
    if sys.platform != "linux" or PYTHON not in ("3.11", "3.12"):
        raise LlmcError(
            "This server needs Linux and Python 3.11 or 3.12. Elsewhere, use the repository's Dockerfile."
        )
    with suppress(AlreadyInstalled), staged_folder(HOME, keep_installed) as home:
        print(f"Installing {SERVER} into {HOME}", file=sys.stderr)
        pip_install(home / "wheel", SERVER)
        stub = home / BUNDLE / "python_backend_stubs" / PYTHON / "triton_python_backend_stub"
        shutil.copy(stub, home / BUNDLE / "backends/python")
        venv.create(home / "python", symlinks=True)
        packages = home / f"python/lib/python{PYTHON}/site-packages"
        pip_install(packages, *NUMPY)
        (packages / "caller.pth").write_text(
            "import os, site; list(map(site.addsitedir, os.environ['LLMC_SITE_PACKAGES'].split(os.pathsep)))\n"
        )


def plain_path(folder: Path) -> str:
    """This server hands paths to a shell unquoted, so one with spaces or the like is reached by a descriptor."""
    if shlex.quote(str(folder)) == str(folder):
        return str(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    os.set_inheritable(descriptor, True)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def raise_stack_limit() -> None:
    """To a finite size, since without a limit each thread gets 2 MiB."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    size = max(soft, STACK_KIB << 10)
    if 0 <= hard < size:
        size = hard
        print(
            f"Warning: an HTTP body of {size >> 21} MiB will end the server. Raise `ulimit -Hs`.",
            file=sys.stderr,
        )
    resource.setrlimit(resource.RLIMIT_STACK, (size, hard))


def serve(repository: Path, options: list[str]) -> NoReturn:
    def ahead_of(variable: str, path: object) -> str:
        return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))

    user_packages = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    this_llmc = str(Path(llmc.__file__).parents[1])
    environment = {
        **os.environ,
        "PATH": ahead_of("PATH", HOME / "python/bin"),  # models run in the first python3 on it
        "LD_LIBRARY_PATH": ahead_of("LD_LIBRARY_PATH", sysconfig.get_config_var("LIBDIR")),
        "LLMC_SITE_PACKAGES": os.pathsep.join([this_llmc, *user_packages, *site.getsitepackages()]),
        "AWS_EC2_METADATA_DISABLED": "true",  # or its S3 client asks the network for credentials
    }
    command = [
        str(HOME / BUNDLE / "bin/tritonserver"),
        f"--model-repository={plain_path(repository)}",
        f"--backend-directory={plain_path(HOME / BUNDLE / 'backends')}",
        *(f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")),
        "--allow-gpu-metrics=false",
        *options,
    ]
    raise_stack_limit()
    os.execve(command[0], command, environment)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("repository", nargs="?", type=Path, help="a folder that `llmc triton` wrote")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="passed to tritonserver")
    arguments = parser.parse_args()
    if arguments.repository and not arguments.repository.is_dir():
        parser.error(
            f"{arguments.repository} is not a folder. Write one with `llmc triton DIR -o REPOSITORY`."
        )
    try:
        install()
    except LlmcError as error:
        parser.exit(2, f"Error: {error}\n")
    if arguments.repository:
        serve(arguments.repository.resolve(), arguments.options)


if __name__ == "__main__":
    main()
