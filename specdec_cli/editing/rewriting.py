"""Has a model write a file again, with one change."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from specdec_cli.editing.checks import check_edit, did_more_than_rename, refusal
from specdec_cli.editing.instruction import may_shorten, renames, replace_word
from specdec_cli.editing.prompt import FENCE, EditPrompt, edit_prompt
from specdec_cli.editing.word_swap import find_swap
from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.reporting import Reporter
from specdec_cli.system.inputs import clean_text

if TYPE_CHECKING:
    from specdec_cli import Model, Result

GROWTH_TOKENS = 1024  # An answer may be this much longer than twice the file.
LINE_TOKENS = 48


@dataclass(frozen=True)
class Rewrite:
    model: Model
    name: str
    text: str
    instruction: str
    context: str
    max_tokens: int | None
    reporter: Reporter

    def run(self, on_written: Callable[[Result], None]) -> str:
        """The new text. Raises unless it is whole and passes the checks."""
        prompt = edit_prompt(self.name, self.text, self.instruction, self.context)
        result = self._write(prompt)
        if FENCE in prompt.closing and f"\n{FENCE}" in _body(result, prompt):  # The change is a code block of its own.
            result = self._write(prompt := edit_prompt(self.name, self.text, self.instruction, self.context, False))
        on_written(result)
        if not (result.stop_string or result.text.endswith(prompt.closing)):
            limit = "The answer reached its limit. If the file should grow that much, raise -n."
            why = {"length": limit, "context": result.error}.get(str(result.finish_reason))
            raise refusal("did not finish the file", why)
        new = clean_text(_body(result, prompt)).strip("\n")
        if (new == self.text or did_more_than_rename(self.text, new, self.instruction)) and (
            swap := find_swap(self.text, self.instruction, partial(self._complete, prompt))
        ):
            fault = "copied the file as it was" if new == self.text else "changed more than the name"
            self.reporter.notice(f'The model {fault}, so specdec itself replaced the word "{swap[0]}" by "{swap[1]}".')
            new = replace_word(self.text, *swap)
        check_edit(self.name, self.text, new, self.instruction)
        return new

    def _write(self, prompt: EditPrompt) -> Result:
        tokens, expected = len(self.model.tokenize(self.text)), self.text
        needed = len(self.model.tokenize(prompt.message)) + tokens
        if needed > self.model.context_length and not may_shorten(self.instruction):
            raise UsageError(
                f"Reading {self.name} and writing it again takes {needed:,} tokens, and the context holds "
                f"{self.model.context_length:,}. Pipe a part of it to `specdec edit -`, or raise -c."
            )
        for old, new in renames(self.instruction):  # Or each use of the name would waste a wide pass.
            expected = replace_word(expected, old, new)
        stream = self.model.stream(
            prompt.message,
            answer_start=prompt.opening,
            prediction=f"{expected}{prompt.closing}",
            stop=f"{prompt.closing}\n",  # Only a whole line closes the file.
            max_tokens=self.max_tokens or 2 * tokens + GROWTH_TOKENS,
        )
        with stream, self.reporter.task("Editing", len(self.text)) as advance:
            for piece in stream:
                if lost := [notice for notice in piece.stats.notices if "cannot spell" in notice]:
                    raise SpecdecError(f"{lost[0]} An edit would lose it. Name another model with -m.")
                advance(len(piece.text))
        return stream.result

    def _complete(self, prompt: EditPrompt, start: str, stop: list[str]) -> str:
        return self.model.generate(prompt.message, answer_start=start, stop=stop, max_tokens=LINE_TOKENS).text


def _body(result: Result, prompt: EditPrompt) -> str:
    return result.text if result.stop_string else result.text.removesuffix(prompt.closing)
