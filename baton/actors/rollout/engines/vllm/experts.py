"""Reading from vLLM which experts it chose, a token at a time.

vLLM hands its record over only when a request finishes, and many do not: a weight update or a stop string cancels
them. So until then the rows are read from where vLLM's front end collects them, which is in this process.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from baton.models.experts import expert_blocks, record_dtype
from baton.models.loading import without_weights
from baton.models.stored.model import StoredModel


class VllmRecordLayout:
    """Turns vLLM's rows, which have a place for every layer, into rows of the layers that have experts."""

    def __init__(self, stored: StoredModel) -> None:
        skeleton = without_weights(stored)
        blocks = expert_blocks(skeleton)
        names = [name for name, module in skeleton.named_modules() if module in blocks]
        self._layers = [next(int(part) for part in name.split(".") if part.isdigit()) for name in names]
        self._dtype = record_dtype(blocks[0].experts.num_experts)

    def convert(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, self._layers].astype(self._dtype)


class ExpertStream:
    """The experts of one vLLM request, as `Token.experts`. Its first token comes with `prompt_rows` rows."""

    def __init__(self, layout: VllmRecordLayout, llm: Any, request_id: str, prompt_rows: int) -> None:
        self._layout = layout
        self._collected = llm.output_processor
        self._request_id = request_id
        self._due = prompt_rows
        self._chunks_read = 0
        self._rows_read = 0
        self._rows = np.empty(0)  # read, and not yet taken

    def take(self, output: Any) -> np.ndarray:
        """For the next token, which is in `output`. Nothing may have been awaited since vLLM gave that output."""
        if not len(self._rows):
            self._rows = self._layout.convert(self._read(output))
            self._rows_read += len(self._rows)
        taken, self._rows = np.split(self._rows, [self._due])
        if len(taken) != self._due:
            raise RuntimeError(f"vLLM recorded the experts of {len(taken)} tokens where {self._due} were due.")
        self._due = 1
        return taken

    def _read(self, output: Any) -> np.ndarray:
        if output.finished:
            return output.outputs[0].routed_experts[self._rows_read :]
        (internal_id,) = self._collected.external_req_ids[self._request_id]
        chunks = self._collected.request_states[internal_id].routed_experts_chunks[self._chunks_read :]
        self._chunks_read += len(chunks)
        return np.concatenate(chunks)
