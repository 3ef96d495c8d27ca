"""`llmc generate`."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llmc.cli.options import engine_argument, input_options, json_option, load_options, opened
from llmc.cli.requests import Requests, print_record
from llmc.format.options import LoadOptions

if TYPE_CHECKING:
    from llmc.runtime.completion import Completion
    from llmc.runtime.jobs import Job


@click.command()
@engine_argument
@click.argument("prompt", required=False)
@click.option("--chat", is_flag=True, help="Send each text as a user's message, through the chat template.")
@click.option("--system", help="A system message to put before it; implies --chat.")
@input_options
@json_option
@click.option("--max-tokens", type=int, default=256)
@click.option("--min-tokens", type=int, default=0, help="Nothing stops a sample before this many tokens.")
@click.option("--temperature", type=float, default=0.0, help="0 is greedy.")
@click.option("--top-k", type=int, default=0, help="Sample from the likeliest k tokens; 0 is all.")
@click.option("--top-p", type=float, default=1.0, help="Sample from the likeliest tokens that hold this mass.")
@click.option("--min-p", type=float, default=0.0, help="Leave out tokens under this share of the best one's chance.")
@click.option("--seed", type=int, help="Gives the same sample every time.")
@click.option("-n", "--n", type=int, default=1, help="Samples for each prompt.")
@click.option("--stop", multiple=True, help="End before this text. May be repeated.")
@click.option("--stop-token-id", "stop_token_ids", type=int, multiple=True, help="End at this token. May be repeated.")
@click.option("--ignore-eos", is_flag=True)
@click.option("--repetition-penalty", type=float, default=1.0)
@click.option("--presence-penalty", type=float, default=0.0)
@click.option("--frequency-penalty", type=float, default=0.0)
@click.option("--logprobs", type=int, help="With --json: each token's log-probability, and the likeliest N tokens'.")
@load_options
def generate(
    folder: Path,
    prompt: str | None,
    chat: bool,
    system: str | None,
    input_path: str | None,
    input_format: str,
    adapter: Path | None,
    as_json: bool,
    load: LoadOptions,
    **sampling: Any,
) -> None:
    """Continue PROMPT, or each prompt of --input. An engine without a tokenizer prints token ids.

    \b
    Example:
      llmc generate engine --chat "What is a compiler?" --temperature 0.7 --seed 1
    """
    from llmc.runtime.sampling import SamplingParams

    params = replace(SamplingParams.read(sampling), adapter=str(adapter) if adapter else None)
    requests = Requests([] if prompt is None else [prompt], input_path, input_format, as_json)

    def as_asked(given: Any) -> Any:
        if isinstance(given, str) and (chat or system is not None):
            given = [{"role": "user", "content": given}]
        is_chat = isinstance(given, list) and isinstance(given[0], dict)
        if system is not None and is_chat and given[0].get("role") != "system":
            return [{"role": "system", "content": system}, *given]
        return given

    with opened(folder, load, "generate", adapter) as runtime:
        if prompt is not None and not as_json and params.n == 1:
            for delta in runtime.stream(as_asked(prompt), params):
                print(delta.text, end="\n" if delta.finish_reason else "", flush=True)
            return

        def make_jobs(given: Any, deliver: Callable[["Completion | Exception"], None]) -> list["Job"]:
            return runtime.generations(as_asked(given), params, False, deliver)

        for line, completions in requests.run(runtime, make_jobs, params.n):
            for completion in completions or ():
                if as_json:
                    print_record(line, asdict(completion))
                else:
                    print(completion.text if runtime.prompts.tokenizer else completion.token_ids, flush=True)
    requests.finish()
