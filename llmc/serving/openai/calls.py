"""What a route is given: the served models, and a way to run requests that end with the HTTP request."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

import fastapi

from llmc.runtime.requests import Request
from llmc.serving.openai.errors import refusing
from llmc.serving.openai.models import Catalogue, ServedModel
from llmc.serving.openai.submission import Submission


class Call:
    def __init__(self, http: fastapi.Request) -> None:
        self.models: Catalogue = http.app.state.models
        self._doorbell, self._cleanup = http.app.state.doorbell, http.state.cleanup

    async def submit(
        self,
        model: ServedModel,
        make_requests: Callable[[], Sequence[Request]],
        parameter: str,
        names: Mapping[str, str] | None = None,
        streams: bool = False,
    ) -> Submission:
        """`parameter` holds the prompts, and `names` are the route's own for keywords of the runtime."""
        submission = Submission(model, self._doorbell, streams)
        self._cleanup.callback(submission.cancel)
        with refusing(parameter, names):
            await submission.start(make_requests)
        return submission


async def _call(http: fastapi.Request) -> Call:
    return Call(http)  # FastAPI would run a class in a thread


ThisCall = Annotated[Call, fastapi.Depends(_call)]
