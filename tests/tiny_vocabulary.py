"""The vocabularies of tiny models, loaded without their weights."""

import os
import weakref

from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import llama_cpp
from specdec_cli.llama.vocabulary import Vocabulary
from tests.tiny_models import write_model

# SentencePiece as Llama 2 and Mistral use it.
LEADING_SPACE = {"tokenizer": "llama", "metadata": {"tokenizer.ggml.add_space_prefix": True}}
NO_THINK_TOKENS = {"<think>": "<aa>", "</think>": "<bb>"}


def tiny_vocabulary(folder, **options):
    path = write_model(folder / "vocabulary.gguf", **options)
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    vocabulary = Vocabulary(model, Header(path))
    weakref.finalize(vocabulary, llama_cpp.llama_model_free, model)
    return vocabulary


def spelled(vocabulary, tokens):
    return b"".join(vocabulary.piece(token) or vocabulary.spelling(token).encode() for token in tokens).decode()


class Pieces:
    """A vocabulary of the given texts. The id after them is the end token."""

    def __init__(self, pieces):
        self.pieces = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
        self.end = len(self.pieces)

    def piece(self, token):
        return b"" if token == self.end else self.pieces[token]

    def spelling(self, token):
        return f"<|{token}|>"

    def is_end(self, token):
        return token == self.end
