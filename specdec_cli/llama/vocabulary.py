"""A model's tokenizer: text to tokens, and tokens to bytes."""

import copy
import ctypes
from collections.abc import Iterable
from functools import cached_property

from specdec_cli.errors import SpecdecError
from specdec_cli.llama.chunks import tokenize_in_chunks
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.library import llama_cpp

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
_BYTE_TOKENS = [b"<0x%02X>" % byte for byte in range(256)]
_USUAL_PIECE_BYTES = 64


class Vocabulary:
    """llama.cpp aborts on an id outside the vocabulary, so ids here come only from this model."""

    def __init__(self, model: llama_cpp.llama_model_p, header: Header) -> None:
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab is not None
        self.handle = vocab
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        self.bos: int = llama_cpp.llama_vocab_bos(vocab)  # Either may be -1.
        self.eos: int = llama_cpp.llama_vocab_eos(vocab)
        self._header = header
        self._pieces: dict[int, bytes] = {}

    def tokenize(self, text: str, parse_control: bool = False, *, continues: bool = False) -> list[int]:
        """Adds no BOS or EOS. Text that `continues` other text does not get SentencePiece's leading space."""
        self._check_spellable(text)

        def tokenize_chunk(chunk: str, continues: bool) -> list[int]:
            if continues and (lead := self._lead):
                tokens = self._tokenize(f"\n{chunk}", parse_control)
                if tokens[: len(lead)] == lead:
                    return tokens[len(lead) :]
            return self._tokenize(chunk, parse_control)

        return tokenize_in_chunks(text, continues, tokenize_chunk)

    @cached_property
    def _lead(self) -> list[int]:
        """If the tokenizer adds a leading space: its tokens for a line break, put first to take that space."""
        tokens = self._tokenize("\n", False) if self.can_spell("\n") else []
        return tokens if tokens and self.piece(tokens[0]).startswith(b" ") else []

    def _tokenize(self, text: str, parse_control: bool) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise SpecdecError("The prompt is not valid UTF-8. Convert it, for example with iconv.") from error
        capacity = len(data) // 2 + 16
        while True:
            tokens = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(self.handle, data, len(data), tokens, capacity, False, parse_control)
            if count >= 0:
                return tokens[:count]
            capacity = -count

    def can_spell(self, text: str) -> bool:
        return self._unspellable(text) is None

    def lost_characters(self, text: str) -> list[str]:
        """A tokenizer that lacks a token for some byte leaves that byte out, or writes its unknown token."""
        unusual = sorted(
            character for character in set(text) if not " " <= character <= "~" and self.can_spell(character)
        )
        spelled = {character: b"".join(map(self.piece, self._tokenize(character, False))) for character in unusual}
        return [
            character
            for character in unusual
            if character.encode() not in spelled[character].replace(b" ", "\u2581".encode())
        ]

    def with_bos(self, tokens: list[int]) -> list[int]:
        """One BOS if the model wants it, whether or not a template already wrote it."""
        wanted = self.bos >= 0 and llama_cpp.llama_vocab_get_add_bos(self.handle)
        return [self.bos, *tokens] if wanted and tokens[:1] != [self.bos] else tokens

    def piece(self, token: int) -> bytes:
        """Empty for a control token."""
        if token not in self._pieces:
            size = -llama_cpp.llama_token_to_piece(self.handle, token, ctypes.create_string_buffer(0), 0, 0, False)
            buffer = ctypes.create_string_buffer(size)
            llama_cpp.llama_token_to_piece(self.handle, token, buffer, size, 0, False)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    def pieces(self) -> list[bytes]:
        """Every token's piece, several times faster than asking for each."""
        buffer, to_piece = ctypes.create_string_buffer(_USUAL_PIECE_BYTES), llama_cpp.llama_token_to_piece
        sizes = (to_piece(self.handle, token, buffer, _USUAL_PIECE_BYTES, 0, False) for token in range(self.size))
        return [buffer.raw[:size] if size >= 0 else self.piece(token) for token, size in enumerate(sizes)]

    def printing(self, tokens: Iterable[int]) -> Vocabulary:
        """A view in which these control tokens have their spellings as their pieces."""
        view = copy.copy(self)
        view._pieces = {token: self.piece(token) or self.spelling(token).encode() for token in tokens}
        return view

    def spelling(self, token: int) -> str:
        """How a special token is written in a prompt; empty for -1."""
        return llama_cpp.llama_vocab_get_text(self.handle, token).decode(errors="replace") if token >= 0 else ""

    def is_end(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self.handle, token))

    def is_control(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_get_attr(self.handle, token) & _CONTROL)

    def special_tokens_in(self, text: str) -> dict[str, int]:
        """Control and user-defined tokens, by spelling."""
        tokens = set(self.tokenize(text, parse_control=True))
        special = (token for token in tokens if llama_cpp.llama_vocab_get_attr(self.handle, token) & _SPECIAL)
        return {spelling: token for token in special if (spelling := self.spelling(token)) and spelling in text}

    def control_tokens_in(self, text: str) -> dict[str, int]:
        return {spelling: token for spelling, token in self.special_tokens_in(text).items() if self.is_control(token)}

    def strips_space(self, token: int) -> tuple[bool, bool]:
        """Whether a special token swallows the white space before it, and after it."""
        attributes = llama_cpp.llama_vocab_get_attr(self.handle, token)
        return bool(attributes & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP), bool(
            attributes & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP
        )

    @property
    def suppressed(self) -> tuple[int, ...]:
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self.handle, ctypes.byref(count))
        return tuple(tokens[: count.value]) if count.value else ()

    @cached_property
    def _spellings_without_byte_fallback(self) -> frozenset[bytes] | None:
        if llama_cpp.llama_vocab_type(self.handle) != llama_cpp.LLAMA_VOCAB_TYPE_SPM:
            return None
        known = frozenset(self._header.tokens)
        return None if known.issuperset(_BYTE_TOKENS) else known

    def _unspellable(self, text: str) -> str | None:
        """A SentencePiece tokenizer aborts on a character for which it has neither a token nor byte tokens."""
        if (known := self._spellings_without_byte_fallback) is not None:
            for character in set(f" {text}".replace(" ", "\u2581")):
                data = character.encode(errors="surrogatepass")
                if data not in known and not known.issuperset(_BYTE_TOKENS[byte] for byte in data):
                    return character
        return None

    def _check_spellable(self, text: str) -> None:
        if character := self._unspellable(text):
            raise SpecdecError(f"{self._header.path} has no token for {character!r}. Take it out of the prompt.")
