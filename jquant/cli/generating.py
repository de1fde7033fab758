"""What `generate` and `chat` share: the options of decoding, and printing an answer as it comes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from jquant.pipelines import Piece

System = Annotated[str | None, typer.Option(help="A system prompt, in place of the chat template's own.")]
Temperature = Annotated[float | None, typer.Option(help="Sample at this temperature; 0 is greedy.")]
TopK = Annotated[int | None, typer.Option(help="Sample from this many likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample from the likeliest tokens with this total share.")]
MinP = Annotated[float | None, typer.Option(help="Sample from tokens at least this share as likely as the best.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
RepetitionPenalty = Annotated[float | None, typer.Option(help="Above 1, repeats get less likely.")]
Stop = Annotated[list[str] | None, typer.Option(help="End before this text. May be given several times.")]
PromptLookup = Annotated[int | None, typer.Option(help="Guess this many tokens ahead by copying earlier text; try 10.")]
Draft = Annotated[str | None, typer.Option(help="A small model with the same tokenizer, to guess tokens ahead.")]
DraftTokens = Annotated[int | None, typer.Option(help="How many tokens --draft guesses at a time.")]
CacheDtype = Annotated[str | None, typer.Option(help="Of the keys and values: int8, float16, bfloat16 or float32.")]


def sampling_options(**sampling: float | None) -> dict[str, Any]:
    """Any of these turns sampling on."""
    return sampling | {"do_sample": any(value is not None for value in sampling.values()) or None}


def draft_options(draft: str | None, tokens: int | None, **load_options: Any) -> dict[str, Any]:
    import jquant
    from jquant.errors import InputError

    if draft is None and tokens is not None:
        raise InputError("--draft-tokens has no effect without --draft; name a draft model too.")
    model = None if draft is None else jquant.load(draft, **load_options)
    return {"assistant_model": model, "num_assistant_tokens": tokens}


class Answer:
    """The pieces of one answer so far."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []

    def collect(self, pieces: Iterable["Piece"], *, echo: bool) -> None:
        for piece in pieces:
            self._pieces.append(piece)
            if echo:
                print(piece.text, end="", flush=True)

    @property
    def tokens(self) -> int:
        return sum(len(piece.tokens) for piece in self._pieces)

    @property
    def speed(self) -> float | None:
        """Tokens a second. The first piece waits for the prompt and for compilation, so the clock starts with it."""
        later = sum(len(piece.tokens) for piece in self._pieces[1:])
        return later / (self._pieces[-1].time - self._pieces[0].time) if later else None

    def record(self) -> dict[str, Any]:
        text = "".join(piece.text for piece in self._pieces)
        return {"text": text, "tokens": self.tokens, "tokens_per_second": self.speed}
