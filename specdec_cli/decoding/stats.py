"""The figures of one run. The field names are those of `--json`."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Stats:
    strategy: str = "plain"
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0  # With the end token.
    thinking_tokens: int = 0  # Among those.
    target_passes: int = 0  # The prompt counts as one, and yields the first token.
    draft_passes: int = 0
    stage_passes: int = 0
    drafted: int = 0  # Guesses sent to the target, padding excluded.
    accepted: int = 0  # Never the target's own token.
    accepted_from: dict[str, int] = field(default_factory=dict)  # By source. It is replaced, and never changed.
    relaxed: int = 0  # Accepted guesses that the exact rule would have refused.
    paused_tokens: int = 0  # Generated while the draft model was off because it did not pay.
    accepted_prediction_tokens: int = 0  # Of the prediction, those that appear in the output,
    rejected_prediction_tokens: int = 0  # and the rest.
    bit_exact: bool = True
    seed: int | None = None  # None when decoding is greedy.
    target_device: str = "CPU"
    draft_device: str | None = None  # None when no draft model is loaded.
    load_seconds: float = 0.0
    prefill_seconds: float = 0.0  # Every model's prompt, whenever it is fed.
    draft_prefill_seconds: float = 0.0  # The drafts' part of that.
    plain_seconds: float = 0.0  # What plain decoding would have taken, by the target's cost table.
    decode_seconds: float = 0.0  # First token to last, less any prompt time in between.
    model_seconds: float = 0.0  # The part of `decode_seconds` spent in passes and rollbacks.
    rollback_seconds: float = 0.0  # The part of that spent taking rejected rows back.
    notices: tuple[str, ...] = ()

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    @property
    def tokens_per_pass(self) -> float | None:
        return self.generated_tokens / self.target_passes if self.target_passes else None

    @property
    def tokens_per_second(self) -> float | None:
        """The first token comes from the prompt's pass, so it is not counted."""
        return (self.generated_tokens - 1) / self.decode_seconds if self.decode_seconds > 0 else None

    @property
    def estimated_speedup(self) -> float | None:
        """Over plain decoding. The draft's reading of the prompt counts against it."""
        return (
            self.plain_seconds / (self.decode_seconds + self.draft_prefill_seconds) if self.decode_seconds > 0 else None
        )

    def notice(self, message: str) -> None:
        if message not in self.notices:
            self.notices += (message,)

    def as_json(self) -> dict[str, Any]:
        derived = ("acceptance_rate", "tokens_per_pass", "tokens_per_second", "estimated_speedup")
        return asdict(self) | {name: getattr(self, name) for name in derived}
