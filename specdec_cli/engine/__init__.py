"""Loads models and runs requests on them. Other packages import only these names."""

from specdec_cli.engine.default_draft import save_verdict, with_default_draft
from specdec_cli.engine.engine import Engine, Job
from specdec_cli.engine.loader import Reuse, budget_for, place, read_target_header
from specdec_cli.engine.prompting import SAMPLER_SETTINGS
from specdec_cli.engine.request import Gbnf, Grammar, Request
from specdec_cli.engine.result import Logprob, Piece, Result

__all__ = [
    "SAMPLER_SETTINGS",
    "Engine",
    "Gbnf",
    "Grammar",
    "Job",
    "Logprob",
    "Piece",
    "Request",
    "Result",
    "Reuse",
    "budget_for",
    "place",
    "read_target_header",
    "save_verdict",
    "with_default_draft",
]
