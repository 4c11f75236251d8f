"""Token ids to text, one token at a time, from a table of each token's bytes."""

import codecs
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import tokenizers

from baton.cluster.errors import StartError

# The decoder of SentencePiece vocabularies such as Llama 2's and Mistral's. Most end with the stripping step.
SENTENCEPIECE_STEPS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
MAX_PARTIAL_CHARACTER_BYTES = 3


class Vocabulary:
    """What each token stands for."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        steps = _decoder_steps(backend)
        kinds = [step["type"] for step in steps]
        self.byte_level = kinds == ["ByteLevel"]
        self.strips_first_space = steps == [*SENTENCEPIECE_STEPS, STRIP_FIRST_SPACE] or kinds == ["WordPiece"]
        if not (self.byte_level or self.strips_first_space or steps == SENTENCEPIECE_STEPS):
            raise StartError(
                f"the tokenizer's decoder ({', '.join(kinds) or 'none'}) is not supported: "
                "it must be byte-level, WordPiece, or SentencePiece with byte fallback"
            )
        spellings = [backend.id_to_token(token) or "" for token in range(max(backend.get_vocab().values()) + 1)]
        if kinds == ["WordPiece"]:
            self._pieces = _word_pieces(spellings, steps[0]["prefix"])
        else:
            self._pieces = _byte_level_pieces(spellings) if self.byte_level else _sentencepiece_pieces(spellings)
        self.longest_token_bytes = max(map(len, self._pieces))
        added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)

    def token_bytes(self, token: int) -> bytes:
        """Empty past the tokenizer's last id, since many models pad their embeddings."""
        return self._pieces[token] if token < len(self._pieces) else b""


class Detokenizer:
    """The text that a list of tokens adds to `context`. It holds back at most one partial character.

    The pieces join to Transformers' decoding of the whole list, with one exception. There, one invalid byte in a run
    of SentencePiece byte tokens turns the whole run into U+FFFD; here the run's valid characters, already sent, stay.
    """

    def __init__(
        self, vocabulary: Vocabulary, skip_special_tokens: bool, context: Sequence[int] = (), kept: Collection[int] = ()
    ) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        if kept:
            self._skipped = self._skipped.difference(kept)
        self._strip_space = vocabulary.strips_first_space
        self._partial = b""
        # Only the end of the context matters: whether it has text at all, and whether it stops inside a character.
        start, seen_bytes = len(context), 0
        while start and seen_bytes < MAX_PARTIAL_CHARACTER_BYTES:
            start -= 1
            if context[start] not in self._skipped:
                seen_bytes += len(vocabulary.token_bytes(context[start]))
        for token in context[start:]:
            self.add(token)

    def add(self, token: int) -> str:
        piece = self._vocabulary.token_bytes(token)
        if not piece or token in self._skipped:
            return ""
        if self._strip_space:
            piece, self._strip_space = piece.removeprefix(b" "), False
        if piece.isascii() and not self._partial:
            return piece.decode()
        return self._decode(self._partial + piece, final=False)

    def flush(self) -> str:
        """Gives up on a partial character, which becomes U+FFFD."""
        return self._decode(self._partial, final=True)

    def _decode(self, data: bytes, final: bool) -> str:
        if self._vocabulary.byte_level:
            text, used = codecs.utf_8_decode(data, "replace", final)
        else:
            # Byte fallback marks every invalid byte, where "replace" marks a cut character once.
            text, used = codecs.utf_8_decode(data, "surrogateescape", final)
            if not text.isascii():
                text = re.sub("[\udc80-\udcff]", "\ufffd", text)
        self._partial = data[used:]
        return text


def _decoder_steps(backend: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    # A decoder is only written out as part of a tokenizer, so it gets an empty one.
    holder = tokenizers.Tokenizer(tokenizers.models.BPE())
    holder.decoder = backend.decoder
    decoder = json.loads(holder.to_str())["decoder"]
    return decoder.get("decoders", [decoder]) if decoder else []


def _byte_level_pieces(spellings: list[str]) -> list[bytes]:
    """A visible Latin-1 character spells its own byte, and the other bytes take the characters from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(0x100)).difference(visible))
    byte_of = {chr(byte): byte for byte in visible} | {chr(0x100 + index): byte for index, byte in enumerate(hidden)}

    def piece(spelling: str) -> bytes:
        try:
            return bytes(map(byte_of.__getitem__, spelling))
        except KeyError:  # an added token, written as plain text
            return spelling.encode()

    return [piece(spelling) for spelling in spellings]


def _word_pieces(spellings: list[str], prefix: str) -> list[bytes]:
    return [(word[len(prefix) :] if word.startswith(prefix) else " " + word).encode() for word in spellings]


def _sentencepiece_pieces(spellings: list[str]) -> list[bytes]:
    byte_tokens = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(0x100)}
    return [byte_tokens.get(spelling) or spelling.replace("▁", " ").encode() for spelling in spellings]
