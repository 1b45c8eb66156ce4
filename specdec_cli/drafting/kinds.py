"""Every kind of file that can draft. The first that knows a file takes it."""

from specdec_cli.drafting.draft_model import LoadedDraftModel
from specdec_cli.drafting.drafter import LoadedDraft
from specdec_cli.drafting.mtp_head import LoadedMtpHead
from specdec_cli.drafting.text_draft import LoadedTextDraft
from specdec_cli.llama.gguf.header import Header

KINDS: tuple[type[LoadedDraft], ...] = (LoadedMtpHead, LoadedTextDraft, LoadedDraftModel)


def kind_of(target: Header, draft: Header) -> type[LoadedDraft]:
    return next(kind for kind in KINDS if kind.is_its_kind(target, draft))


def why_unfit_to_draft(target: Header, draft: Header) -> str | None:
    return kind_of(target, draft).why_unfit(target, draft)
