"""One step: gathers scheduled work into a Batch, and hands each job its share of the output."""

from collections.abc import Iterator

import numpy as np

from llmc.format.batch import EDIT, SAMPLING, Batch, StepOutput
from llmc.runtime.jobs import Job, Rows
from llmc.weights.recipes import Array

Work = list[tuple[Job, int, int]]


def _int32(values: object) -> Array:
    return np.array(values, np.int32)


class Step:
    def __init__(self, work: Work, block_size: int) -> None:
        self.work = work
        self._sampled: list[Job] = []
        self._reads: list[tuple[Job, Rows, int, range, range]] = []
        jobs, starts, stops = zip(*work, strict=True)
        context_lens = _int32(stops)
        lengths = context_lens - _int32(starts)
        query_starts = np.zeros(len(work) + 1, np.int32)
        np.cumsum(lengths, out=query_starts[1:])
        owner = np.repeat(np.arange(len(work)), lengths)
        positions = np.arange(len(owner), dtype=np.int32) + (context_lens - query_starts[1:])[owner]

        columns = -(-max(stops) // block_size)
        rows = b"".join([job.blocks[:columns].tobytes().ljust(4 * columns, b"\0") for job in jobs])
        block_table = np.frombuffer(rows, np.int32).reshape(len(work), columns)
        token_ids, feedback, embeds = self._tokens()
        sampled_rows = self._choose_sampled(query_starts.tolist())
        sampling = np.frombuffer(bytearray().join([job.settings for job in self._sampled]), SAMPLING)
        sampling["position"] = positions[sampled_rows]
        logit_rows, hidden_rows, hidden_starts = self._choose_read(query_starts, len(sampled_rows))
        self.batch = Batch(
            token_ids=token_ids,
            positions=positions,
            slots=block_table[owner, positions // block_size] * block_size + positions % block_size,
            adapters=_int32([job.slot for job in jobs])[owner],
            query_starts=query_starts,
            context_lens=context_lens,
            block_table=block_table,
            logit_rows=_int32(sampled_rows + logit_rows),
            hidden_rows=_int32(hidden_rows),
            hidden_starts=_int32(hidden_starts),
            sampling=sampling,
            edits=self._edits(),
            embeds=embeds,
            feedback=feedback,
            keep_logits=any(logits for _, _, _, logits, _ in self._reads),
        )

    def _tokens(self) -> tuple[Array, Array | None, Array | None]:
        ids: list[int] = []
        unseen, sources, embeds, embed_count = [], [], [], 0
        for job, start, stop in self.work:
            if start == len(job.tokens):
                unseen.append(len(ids))
                sources.append(job.sampled_row)
                ids.append(0)
                continue
            if job.embeds is not None and start < len(job.embeds):
                embeds.append(given := job.embeds[start:stop])
                ids += range(-1 - embed_count, -1 - embed_count - len(given), -1)
                embed_count, start = embed_count + len(given), start + len(given)
            ids += job.tokens[start:stop]
        feedback = None
        if unseen:
            feedback = np.full(len(ids), -1, np.int32)
            feedback[unseen] = sources
        return _int32(ids), feedback, np.concatenate(embeds) if embeds else None

    def _choose_sampled(self, query_starts: list[int]) -> list[int]:
        rows: list[int] = []
        for (job, _, stop), end in zip(self.work, query_starts[1:], strict=True):
            if len(job.tokens) <= stop < job.max_length:
                job.sampled_row = len(rows)
                rows.append(end - 1)
                self._sampled.append(job)
        return rows

    def _choose_read(self, query_starts: Array, sampled: int) -> tuple[list[int], list[int], list[int]]:
        logit_rows: list[int] = []
        hidden_rows: list[int] = []
        hidden_starts: list[int] = []
        for index, (job, start, stop) in enumerate(self.work):
            if not job.reads_rows or stop <= job.asked:
                continue
            first, job.asked = max(start, job.asked), stop
            offset = int(query_starts[index]) - start
            logits = range(0)
            if job.wants_all_logits:
                logits = range(sampled + len(logit_rows), sampled + len(logit_rows) + stop - first)
                logit_rows += range(offset + first, offset + stop)
            elif len(job.tokens) <= stop < job.max_length:
                logits = range(job.sampled_row, job.sampled_row + 1)
            wanted = range(offset + max(first, job.hidden_span.start), offset + min(stop, job.hidden_span.stop))
            runs = range(len(hidden_rows), len(hidden_rows) + len(wanted))[: 1 if job.sums_hidden else None]
            hidden = range(len(hidden_starts), len(hidden_starts) + len(runs))
            hidden_starts += runs
            hidden_rows += wanted
            self._reads.append((job, Rows(first, stop), offset, logits, hidden))
        return logit_rows, hidden_rows, hidden_starts

    def _edits(self) -> Array:
        parts = []
        for row, job in enumerate(self._sampled):
            if job.has_edits:
                parts.append(job.edits())
                parts[-1]["row"] = row
        return np.concatenate(parts) if parts else np.zeros(0, EDIT)

    def rows(self, output: StepOutput) -> Iterator[tuple[Job, Rows]]:
        def share(array: Array | None, span: range) -> Array | None:
            return array[span.start : span.stop] if span and array is not None else None

        for job, rows, offset, logits, hidden in self._reads:
            rows.logits = share(output.logits, logits)
            rows.hidden, rows.scores = share(output.hidden, hidden), share(output.scores, hidden)
            if output.taps is not None:
                rows.taps = output.taps[:, offset + rows.start : offset + rows.stop]
            yield job, rows

    def tokens(self, output: StepOutput) -> Iterator[tuple[Job, int, dict[int, float] | None]]:
        return zip(self._sampled, output.tokens, map(output.logprobs.get, range(len(self._sampled))), strict=True)
