"""`auto`: prices every draft step and every guess, and buys only what is expected to save time."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specdec_cli.decoding.timed_model import TimedModel
from specdec_cli.decoding.tree import Draft, Node, Path, Room, by_probability
from specdec_cli.drafting.draft_model import FOLDED_ROWS
from specdec_cli.drafting.drafter import Drafter
from specdec_cli.drafting.exploration import Exploration
from specdec_cli.drafting.prices import Prices
from specdec_cli.drafting.sources import Sources
from specdec_cli.drafting.width_keeper import WidthKeeper

RATE_KEPT = 0.9  # Of the recent rate, from one round to the next.
TRIAL = 0.2  # Of a plain pass: until the draft has been right once, a round stops drafting on reaching this.
SURE = 0.88  # A guess this likely needs no opinion from the draft model.
LOOKAHEAD = 8  # Draft steps.
FIRST_HORIZON = 96  # How many tokens an answer is expected to go on for, at its start.
SHORT_ANSWER = 32  # It may well end within this many, though,
RISKED_SECONDS, RISKED_SHARE = 1.0, 0.025  # and must then lose no more than this, or this share of the prompt's time.
MIN_PROBABILITY = 0.02
EAGER_ROUNDS, RECONSIDER_EVERY = 4, 4  # Deciding costs time too, so a long pause is not weighed in every round.
WASTED_STEPS = 0.25  # Some drafts take a step that is not verified: the one that shows the run is over.
DRAFT_TIMINGS, TIMINGS_KEPT = 0.4, 0.995  # A paused draft is timed once, and again after some 200 rounds.
VERY_GOOD_DRAFT = np.full((1, LOOKAHEAD), 0.9)
MIN_SAVING_TO_AUDIT = 0.12  # The share of time that a very good draft would have to save.


class Planner:
    def __init__(self, sources: Sources, target: TimedModel) -> None:
        self._sources = sources
        self._target = target
        self._exploration = Exploration(target.costs)
        self._keeper = WidthKeeper(target)
        self._recent_tokens = self._recent_seconds = 0.0  # Modelled seconds, so that the rate shares the costs' scale.
        self._length = 0
        self._round_seconds = 0.0
        self._paused = False
        self._rounds_paused = 0
        self._draft_timings = 0.0  # Recent ones.

    def propose(self, text: Sequence[int], room: Room) -> Draft:
        self._account_for_last_round(len(text))
        self._sources.follow(text, learn=True)
        rate = self._recent_tokens / self._recent_seconds if self._recent_seconds else 0.0
        prices, root = self._prices(room, rate), Node()
        self._sources.grow(root, self._min_probability(prices), room.depth)
        self._round_seconds = 0.0
        if (draft := self._sources.draft) and room.depth:
            self._consult(draft, root, prices, room)
        return self._best_part(root, prices, room)

    def _prices(self, room: Room, rate: float) -> Prices:
        """A paused draft makes no guesses to show that a wider pass would pay, so it may invest in the change."""
        surcharges, draft = self._keeper.surcharges(), self._sources.draft
        if surcharges and draft and room.depth and self._paused and (self._rounds_paused + 1) % RECONSIDER_EVERY == 0:
            free = Prices(self._target, room, self._length, rate, {})
            if self._draft_pays(draft, free, room, investment=free.rate * max(surcharges.values())):
                return free
        return Prices(self._target, room, self._length, rate, surcharges)

    def _account_for_last_round(self, length: int) -> None:
        if self._length:
            tokens = length - self._length
            self._recent_tokens = RATE_KEPT * self._recent_tokens + tokens
            self._recent_seconds = RATE_KEPT * self._recent_seconds + self._round_seconds
            self._exploration.earn(self._round_seconds)
            self._target.stats.paused_tokens += tokens * self._paused
        self._length = length

    def _min_probability(self, prices: Prices) -> float:
        """Well under a guess's price: a poor guess is still better than padding."""
        return max(MIN_PROBABILITY, prices.cheapest_guess / 3)

    def _best_part(self, root: Node, prices: Prices, room: Room) -> Draft:
        root.keep_best(room.guesses, room.leaves)
        probabilities = [node.path_probability for node in by_probability(root.descendants())]
        self._keeper.weigh(probabilities, room.pending, self._length, prices.rate)
        if not root.children:
            return self._no_guesses(root, prices, room)
        values = [0.0, *prices.values(np.array(probabilities)).tolist()]
        count = self._exploration.choose(values, prices)
        if not self._target.model.replays_on_rejection:
            count = min(len(probabilities), prices.widths[count] - room.pending)
        root.keep_best(count, room.leaves)
        if not count:
            return self._no_guesses(root, prices, room)
        self._round_seconds += prices.seconds[count]
        return Draft(root, prices.widths[count])

    def _no_guesses(self, root: Node, prices: Prices, room: Room) -> Draft:
        self._round_seconds += prices.seconds[0]
        return Draft(root, self._exploration.width_without_guesses(room.pending, prices))

    def _consult(self, draft: Drafter, root: Node, prices: Prices, room: Room) -> None:
        self._draft_timings *= TIMINGS_KEPT
        self._rounds_paused += self._paused
        if self._paused and self._rounds_paused > EAGER_ROUNDS and self._rounds_paused % RECONSIDER_EVERY:
            return
        self._paused = not self._draft_pays(draft, prices, room)
        if self._paused:
            self._check_paused_draft(draft, prices, room)
            return
        self._rounds_paused = 0
        while self._draft_step(draft, root, prices, room):
            if not self._sources.chances.draft_is_proven and self._round_seconds > TRIAL * prices.plain_seconds:
                break

    def _draft_pays(self, draft: Drafter, prices: Prices, room: Room, investment: float = 0.0) -> bool:
        """Reading the text that it has missed is an investment, which the rest of the answer must pay back."""
        gain, tokens = self._steps_gain(draft, prices, room, [], self._futures())
        saving_per_token = (gain - prices.of_draft_rows(draft.costs, 1)) / tokens
        if saving_per_token <= 0:
            return False
        stats, rest = self._target.stats, max(0, draft.unread_after_prompt - FOLDED_ROWS)
        price = prices.of_prompt(draft.costs, draft.unread_of_prompt) + prices.of_draft_rows(draft.costs, rest)
        price += investment
        if stats.generated_tokens < SHORT_ANSWER:
            risk = price - saving_per_token * (SHORT_ANSWER - stats.generated_tokens)
            if risk > prices.rate * max(RISKED_SECONDS, RISKED_SHARE * stats.prefill_seconds):
                return False
        return saving_per_token * min(room.tokens_left, FIRST_HORIZON + stats.generated_tokens) > price

    def _check_paused_draft(self, draft: Drafter, prices: Prices, room: Room) -> None:
        """A paused draft would stay paused for good, unless its guesses and its costs go on being checked."""
        step_price = prices.of_draft_rows(draft.costs, 1)
        # A stored cost may come from a busier day, and then it overstates the price of checking it too.
        if self._draft_timings < DRAFT_TIMINGS and self._exploration.spend(min(step_price, 0.2) / prices.rate):
            self._draft_timings += 1
            draft.time_a_pass()
        if not draft.has_read_prompt:
            return
        gain, tokens = self._steps_gain(draft, prices, room, [], VERY_GOOD_DRAFT)
        if (gain - step_price) / tokens < MIN_SAVING_TO_AUDIT:
            return
        if not draft.can_fall_behind:  # It has no unread text to be scored on.
            if self._exploration.spend(step_price / prices.rate):
                draft.forecast([()])
        elif (rows := self._sources.rows_for_audit()) and self._exploration.spend(
            prices.of_draft_rows(draft.costs, rows) / prices.rate
        ):
            self._sources.audit_draft()

    def _draft_step(self, draft: Drafter, root: Node, prices: Prices, room: Room) -> bool:
        """Ask the draft about the first doubtful place on the likeliest path, if that is expected to pay."""
        line = [root]
        while line[-1].children:
            line.append(line[-1].children[0])
        unasked = (node for node in line if node.path not in draft.proposals)
        tip = next(
            (n for n in unasked if not n.children or n.children[0].path_probability < SURE * n.path_probability), None
        )
        if tip is None or len(tip.path) >= room.depth or not draft.has_room_for([tip.path]):
            return False
        probabilities = [node.path_probability for node in line[1:]]
        gain, _ = self._steps_gain(draft, prices, room, probabilities[: len(tip.path)], self._futures(), probabilities)
        rows = len(draft.missing_rows([tip.path])) + (() not in draft.proposals)
        # Text must be read some time anyway, so only the rows of guesses count against this step.
        if gain <= prices.of_draft_rows(draft.costs, rows):
            return False
        paths = self._with_riders(draft, root, tip, prices, room)
        self._round_seconds += _forecast_price(draft, paths, prices) / prices.rate
        self._draft_timings = 1
        draft.forecast(paths)
        self._sources.grow(root, self._min_probability(prices), room.depth)
        return True

    def _with_riders(self, draft: Drafter, root: Node, tip: Node, prices: Prices, room: Room) -> list[Path]:
        """More rows for the same draft pass, where a row costs less than the step that it may save or add."""
        paths = [tip.path]
        if draft.max_leaves == 1 or draft.costs.change:  # Each change in the number of rows would be dear.
            return paths
        step_price, typical = prices.of_draft_rows(draft.costs, 1), self._futures().mean()
        for node in by_probability(root.descendants()):
            if node is tip or node.path in draft.proposals or len(node.path) >= room.depth:
                continue
            child_value = node.path_probability * typical - prices.one_more_guess
            if node.path[: len(tip.path)] == tip.path:  # Staging: lookup guesses the draft's own next token.
                gain = step_price * node.path_probability / tip.path_probability if child_value > 0 else 0
            else:  # A branch.
                gain = child_value if room.leaves > 1 else 0
            if gain <= 0:
                continue
            extra = _forecast_price(draft, [*paths, node.path], prices) - _forecast_price(draft, paths, prices)
            if gain > extra and draft.has_room_for([*paths, node.path]):
                paths.append(node.path)
        return paths

    def _futures(self) -> NDArray[np.float64]:
        """Runs of recent chances, one to a row. Their spread matters: the planner will see them before it verifies."""
        return self._sources.chances.recent_draft_runs(LOOKAHEAD)

    def _steps_gain(
        self,
        draft: Drafter,
        prices: Prices,
        room: Room,
        probabilities: Sequence[float],
        futures: NDArray[np.float64],
        alternative: Sequence[float] = (),
    ) -> tuple[float, float]:
        """What drafting on from a chain adds to the `alternative` chain, before the first step's price is paid.

        Also returns the number of tokens that such a round yields.
        """
        depth, steps = len(probabilities), min(LOOKAHEAD, room.depth - len(probabilities))
        chains = np.empty((len(futures), depth + steps))
        chains[:, :depth] = probabilities
        chains[:, depth:] = futures[:, :steps].cumprod(axis=1) * (probabilities[-1] if probabilities else 1)
        further_steps = np.arange(steps) + WASTED_STEPS
        values = prices.values(chains)[:, depth:] - prices.of_draft_rows(draft.costs, 1) * further_steps
        without = max(0.0, float(prices.values(np.array(alternative)).max())) if alternative else 0.0
        rows, best = np.arange(len(values)), values.argmax(axis=1)
        gains, accepted = values[rows, best] - without, chains.cumsum(axis=1)[rows, depth + best]
        pays = gains > 0
        return float(gains @ pays) / len(rows), 1 + float(accepted @ pays) / len(rows)


def _forecast_price(draft: Drafter, paths: Sequence[Path], prices: Prices) -> float:
    """One draft step over these paths, with the unread text that leads it."""
    return prices.of_draft_rows(draft.costs, len(draft.missing_rows(paths)) + min(draft.unread, FOLDED_ROWS))
