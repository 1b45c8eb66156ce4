"""What a kind of drafter must provide: a `LoadedDraft` for as long as it is loaded, and a `Drafter` for each run.

A new kind is one file with both, and one entry in `kinds.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from specdec_cli.decoding.acceptance import MatchRule, Proposal
from specdec_cli.decoding.costs import CostTable
from specdec_cli.decoding.tree import Path
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.loaded import LoadedModel, RunContext
from specdec_cli.llama.model import Follower
from specdec_cli.llama.vocabulary import Vocabulary
from specdec_cli.llama.weights import Weights
from specdec_cli.reporting import Reporter
from specdec_cli.text.messages import Message

GUESS_ROOM = 32  # Kept free at the end of a drafter's context.

# Makes a model of this context length from the weights, with the prompt reuse that the user has asked for.
OpenModel = Callable[[Weights, int], LoadedModel]


class Drafting(NamedTuple):
    """The run that a drafter joins."""

    context: RunContext
    rule: MatchRule
    prompt: Sequence[int]
    messages: Sequence[Message]  # Empty where only the prompt says it all: it is raw, or shows tools.
    vocabulary: Vocabulary  # The target's.


class Drafter(ABC):
    """Proposes what follows the text, and what follows a path of guesses, in the target's tokens.

    The defaults describe one that keeps up with the text at no cost.
    """

    costs: CostTable
    max_leaves = 1
    can_fall_behind = False
    proposals: dict[Path, Proposal]  # For the current text.
    passes = 0

    @property
    def prefill_seconds(self) -> float:
        return 0.0

    @abstractmethod
    def follow(self, text: Sequence[int]) -> None:
        """The text has grown. Keep the guesses that came true, and forget the rest."""

    @abstractmethod
    def forecast(self, paths: Sequence[Path]) -> None:
        """Add the proposals after these paths. There must be room for them."""

    @abstractmethod
    def has_room_for(self, paths: Sequence[Path]) -> bool: ...

    @abstractmethod
    def time_a_pass(self) -> None:
        """Correct the cost table without reading anything."""

    def missing_rows(self, paths: Sequence[Path]) -> list[Path]:
        """The paths, and their beginnings, that it has not been fed, parents first."""
        wanted = {path[:length]: None for path in paths for length in range(1, len(path) + 1)}
        return [path for path in wanted if path not in self.proposals]

    @property
    def has_read_prompt(self) -> bool:
        return True

    @property
    def unread_of_prompt(self) -> int:
        """Tokens that it must read as a prompt before its next guess."""
        return 0

    @property
    def unread_after_prompt(self) -> int:
        """And those that it must read in ordinary passes, the newest included."""
        return int(() not in self.proposals)

    @property
    def unread(self) -> int:
        return self.unread_of_prompt + self.unread_after_prompt

    def read_prompt(self) -> None:  # noqa: B027
        """Now, and not when it is first asked."""

    def audit(self, count: int, read_at_most: int) -> dict[int, Proposal]:
        """What it would have proposed for up to `count` recent tokens that it has not read, by position."""
        return {}


class LoadedDraft(ABC):
    llama_server_type: ClassVar[str]  # What llama-server's --spec-type calls this kind.
    is_mtp_head: ClassVar[bool] = False  # llama.cpp loads a head's tensors only when it is asked to.

    weights: Weights
    fingerprint: str
    follower: Follower | None = None  # Is told of the target's hidden rows.

    @abstractmethod
    def __init__(self, weights: Weights, context_limit: int, open_model: OpenModel) -> None: ...

    @staticmethod
    @abstractmethod
    def is_its_kind(target: Header, draft: Header) -> bool: ...

    @staticmethod
    @abstractmethod
    def why_unfit(target: Header, draft: Header) -> str | None: ...

    @abstractmethod
    def get_ready(self, reporter: Reporter) -> None:
        """Time its passes, unless that has been done."""

    @abstractmethod
    def start(self, drafting: Drafting, name: str) -> Drafter: ...

    @abstractmethod
    def close(self) -> None: ...
