"""A vector for each text."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from jquant.errors import InputError
from jquant.pipelines.base import as_items, check_text, is_text
from jquant.pipelines.encoders import modules
from jquant.pipelines.encoders.reading import Reading


class Embedding(Reading):
    def __call__(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        pooling: str | None = None,
        normalize: bool = False,
        truncate: bool = False,
    ) -> np.ndarray:
        """Float32 `[D]` for one text, or `[N, D]` for a list.

        Args:
            prompt_name: one of the checkpoint's prompts, such as "query". By default, its default prompt.
            prompt: any text to put in front instead.
            pooling: replaces the checkpoint's pooling, or the mean if it has none.
            normalize: scale the vectors to length 1, even if the checkpoint does not.
            truncate: cut a text that is too long for the model, even if the checkpoint does not.
        """
        items, single = as_items(texts, is_text, "a text")
        pool, steps, width = self._modules
        if pooling is not None:
            if pooling not in modules.POOLINGS:
                raise InputError(f"There is no pooling {pooling!r}; choose from {', '.join(modules.POOLINGS)}.")
            if len(pool.modes) > 1:
                raise InputError(f"This checkpoint joins {', '.join(pool.modes)}, which one pooling cannot replace.")
            pool = dataclasses.replace(pool, modes=(pooling,))
        prefix = self._prompt(prompt_name, prompt)
        cut_at = modules.length_limit(self) or (self.max_length if truncate else None)
        rows = self.tokenize([self._cased(prefix + text) for text in items], cut_at)
        prompt_length = self._prompt_length(prefix)
        vectors = np.empty((len(items), width), np.float32)
        for index, states in self.states(rows):
            vector = pool(states, prompt_length)
            for step in steps:
                vector = step(vector)
            vectors[index] = vector
        vectors = vectors[:, : self._settings.get("truncate_dim")]
        vectors = modules.normalize(vectors) if normalize else vectors
        return vectors[0] if single else vectors

    @functools.cached_property
    def _modules(self) -> tuple[modules.Pooling, list[modules.Step], int]:
        stack = self.model.spec.encoder or self.model.spec.decoder
        assert stack is not None
        return modules.read_modules(self, stack.output_width)

    @property
    def _settings(self) -> dict[str, Any]:
        return self.read_json("config_sentence_transformers.json")

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise InputError("Give a prompt or the name of one, not both.")
            check_text(prompt)
            return prompt
        prompts, name = self._settings.get("prompts") or {}, name or self._settings.get("default_prompt_name")
        if name is not None and name not in prompts:
            raise InputError(f"This checkpoint has no prompt named {name!r}; it has {', '.join(prompts) or 'none'}.")
        return prompts.get(name) or ""

    def _prompt_length(self, prefix: str) -> int:
        """The tokens up to the prompt's end: those that open a text count, and the one that closes it does not."""
        ids = self.tokenizer(self._cased(prefix), verbose=False)["input_ids"] if prefix else []
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids) if ids else 0

    def _cased(self, text: str) -> str:
        return text.lower() if self._lowers else text

    @functools.cached_property
    def _lowers(self) -> bool:
        return modules.transformer_settings(self).get("do_lower_case", False)
