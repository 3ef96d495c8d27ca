"""The `llmc` command: parses and prints, nothing else. Commands import their work only when they run."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import click

from llmc.base.errors import CheckFailed, LlmcError, LlmcWarning
from llmc.base.version import VERSION
from llmc.cli.bench import bench
from llmc.cli.build import build
from llmc.cli.generate import generate
from llmc.cli.golden import golden
from llmc.cli.inspect import inspect
from llmc.cli.readouts import classify, embed
from llmc.cli.triton import triton

_INTERRUPTED, _BROKEN_PIPE = 128 + signal.SIGINT, 128 + signal.SIGPIPE


@click.group(
    commands=[build, generate, embed, classify, golden, triton, inspect, bench],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(VERSION, prog_name="llmc")
def command() -> None:
    """Compile a language model into an engine, and run it.

    \b
    Example:
      llmc build HuggingFaceTB/SmolLM2-135M-Instruct -o engine
      llmc generate engine --chat "What is a compiler?"

    The exit status is 0 for success, 1 for a failed golden check and 2 for bad input.
    """


def run(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status."""

    def show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
        click.echo(f"Warning: {message}", err=True)

    with warnings.catch_warnings():
        warnings.simplefilter("default", LlmcWarning)
        warnings.showwarning = show_warning
        try:
            with command.make_context("llmc", list(arguments)) as context:
                command.invoke(context)
            sys.stdout.flush()
        except click.exceptions.Exit as stop:
            return stop.exit_code
        except click.ClickException as error:
            error.show()
            return 2
        except BrokenPipeError:
            return _BROKEN_PIPE
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            return _INTERRUPTED
        except MemoryError as error:
            click.echo(f"Error: Out of host memory ({error}). Use a smaller input, or build with --quantize.", err=True)
            return 2
        except (LlmcError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            return 1 if isinstance(error, CheckFailed) else 2
    return 0


def main() -> NoReturn:
    if sys.stdout is None:
        click.echo("Error: Standard output is closed. To discard results, send them to /dev/null.", err=True)
        sys.exit(2)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a build cleans up after itself
    status = run(sys.argv[1:])
    if status:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # without waiting for a step, a download or a read that another thread has begun
    sys.exit(0)
