"""Sentences and their translations, scored with sacrebleu."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from jquant.errors import InputError
from jquant.evaluation import batches
from jquant.evaluation.batches import Batch
from jquant.evaluation.extras import require
from jquant.models import Transformer
from jquant.pipelines import pipeline
from jquant.pipelines.text import languages

_FORCED_SENTENCES = 64
# sacrebleu splits these languages in ways of their own, and knows them only by two letters.
_SHORT_CODES = {"zho": "zh", "cmn": "zh", "jpn": "ja", "kor": "ko"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Translation:
    """BLEU covers all sentences, decoded as the checkpoint says but without sampling. The first 64 are teacher-forced.

    Attributes:
        prompt: what the model is given, with `{}` in place of the sentence.
    """

    sources: Sequence[str]
    references: Sequence[str]
    source_language: str | None = None
    target_language: str | None = None
    prompt: str = "{}"

    def __post_init__(self) -> None:
        require("sacrebleu", "BLEU")
        if isinstance(self.sources, str) or isinstance(self.references, str) or not self.sources:
            raise InputError("Translation needs a list of sentences and a list of their references.")
        if len(self.sources) != len(self.references):
            raise InputError(
                f"There are {len(self.sources)} sentences but {len(self.references)} references; give one for each."
            )
        if "{}" not in self.prompt:
            raise InputError(f"The prompt {self.prompt!r} has no {{}} to stand for the sentence; add one.")

    def scores(self, model: Transformer) -> dict[str, float]:
        translate = self._pipeline(model)
        metric = _bleu(self.target_language or getattr(translate.tokenizer, "target_lang", None) or "")
        texts = translate(
            self._prompts(),
            source_language=self.source_language,
            target_language=self.target_language,
            do_sample=False,
        )
        if model.encoder is None:
            # A decoder goes on writing after the translation.
            texts = [text.strip().partition("\n")[0] for text in texts]
        return {"bleu": metric.corpus_score(_composed(texts), [_composed(self.references)]).score}

    def batch(self, model: Transformer) -> Batch:
        translate = self._pipeline(model)
        tokenizer, prompts = translate.tokenizer, self._prompts()[:_FORCED_SENTENCES]
        references = _composed(self.references[:_FORCED_SENTENCES])
        if model.encoder is None:
            space = "" if tokenizer.chat_template else " "
            targets = [tokenizer(space + text, add_special_tokens=False)["input_ids"] for text in references]
            return batches.answers({}, [translate.tokenize(prompt) for prompt in prompts], targets)
        direction, generation = languages.Direction(), model.origin.generation_config
        if translate.task == "translation":
            presets = translate.config.get("task_specific_params") or {}
            direction = languages.translation(
                tokenizer, presets, generation, self.source_language, self.target_language
            )
        options = generation | dict(direction.options)
        start = options.get("decoder_start_token_id", model.spec.decoder_start_id)
        forced = [token for token in (start, options.get("forced_bos_token_id")) if token is not None]
        # Tokenizers with language tokens cannot encode a target until they are told its language.
        side = "text" if direction.source_token is not None else "text_target"
        rows = tokenizer(**{side: references}, add_special_tokens=False)["input_ids"]
        return batches.answers(
            batches.text_sources([direction.tokenize(tokenizer, prompt) for prompt in prompts]),
            [forced or batches.decoder_prefix(model)] * len(rows),
            [[*row, tokenizer.eos_token_id] for row in rows],
        )

    def _prompts(self) -> list[str]:
        return [self.prompt.replace("{}", source) for source in _composed(self.sources)]

    def _pipeline(self, model: Transformer) -> Any:
        if model.decoder is None or batches.hears_speech(model):
            raise InputError("This model does not write text from text, so it cannot translate sentences.")
        has_languages = self.source_language is not None or self.target_language is not None
        if model.encoder is None and (has_languages or self.prompt == "{}"):
            raise InputError("This model takes no languages; ask for the translation with a prompt that holds {}.")
        # Without a prompt, only the pipeline can tell the model to translate.
        return pipeline(model, "translation" if has_languages or self.prompt == "{}" else None)


def _composed(texts: Sequence[str]) -> list[str]:
    """A letter and its accent as one character, or else equal words would not match."""
    return [unicodedata.normalize("NFC", text) for text in texts]


def _bleu(language: str) -> Any:
    code = re.split("[-_]", language.lower())[0]
    code = _SHORT_CODES.get(code, code)
    try:
        return require("sacrebleu", "BLEU").BLEU(trg_lang=code)
    except RuntimeError as error:
        raise InputError(f"BLEU needs a word splitter for this language: pip install 'sacrebleu[{code}]'.") from error
