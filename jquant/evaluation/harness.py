"""A model class for lm-evaluation-harness, registered as "jquant". Running this module runs the harness's command."""

import collections
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from jquant.errors import InputError, JQuantError
from jquant.evaluation.extras import require
from jquant.evaluation.text import position_limits
from jquant.generation import stream
from jquant.generation.scoring import scores_as_computed
from jquant.pipelines import pipeline
from jquant.pipelines.base import check_count
from jquant.pipelines.batching import batches

try:
    _registry, _models, _helpers, _windows = (
        require(f"lm_eval.{name}", "The harness's model class")
        for name in ("api.registry", "api.model", "models.utils", "utils")
    )
except JQuantError as error:
    if __name__ == "__main__":
        sys.exit(f"jquant: {error}")
    raise

_BATCH_SIZE = 32


class HarnessModel(_models.TemplateLM):  # type: ignore[misc, name-defined]
    """Tokenizes, truncates and stops as the harness's class for transformers does, so their scores can be compared."""

    def __init__(
        self,
        pretrained: Any,
        *,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        """Args:
        pretrained: whatever `jquant.pipeline` takes: a Hub name, a folder or a loaded model.
        max_length: the longest context; by default the checkpoint's.
        add_bos_token: whether the tokenizer adds its special tokens; by default, as it likes.
        device: ignored, since the harness names a CUDA device by default. `backend` chooses ours.
        options: those of `jquant.pipeline`, such as `quantize` and `tokenizer`.
        """
        super().__init__()
        if str(batch_size).startswith("auto"):
            batch_size = max_batch_size or _BATCH_SIZE
        self.batch_size: Any = int(batch_size) if str(batch_size).isdigit() else batch_size
        check_count("batch_size", self.batch_size)
        self._pipeline = pipeline(pretrained, **options)
        self.model, self.tokenizer = self._pipeline.model, self._pipeline.tokenizer
        if self._pipeline.task not in ("text-generation", "translation"):
            raise InputError("The harness needs a model that writes text from text.")
        self.backend = "causal" if self.model.encoder is None else "seq2seq"
        if max_length is None:
            config = self.model.origin.config
            settings = types.SimpleNamespace(**config.get("text_config") or config)
            max_length = _helpers.resolve_max_length(settings, self.tokenizer)
        check_count("max_length", max_length)
        self.max_length = min([max_length, *position_limits(self.model.spec)])
        self._adds_special_tokens = add_bos_token is not False

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if self.tokenizer.chat_template is None:
            raise InputError("This model has no chat template.")
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            # A chat template writes the first token itself.
            has_begun = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = self._adds_special_tokens and not has_begun
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [self._fitted(context, continuation) for _, context, continuation in requests]
        contexts, targets = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        results = [(0.0, False)] * len(pairs)
        with self._pipeline.progress_bar(len(pairs), "requests") as bar:
            for index, scored in scores_as_computed(self.model, contexts, targets, batch_size=self.batch_size):
                results[index] = scored.total, bool(scored.is_greedy.all())
                if (key := requests[index][0]) is not None:
                    self.cache_hook.add_partial("loglikelihood", key, results[index])
                bar.update()
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in _windows.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                windows.append((None, *_windows.make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        groups = collections.defaultdict(list)
        for index, request in enumerate(requests):
            groups[repr(request.args[1])].append(index)
        texts = [""] * len(requests)
        with self._pipeline.progress_bar(len(requests), "requests") as bar:
            for indices in groups.values():
                options = _helpers.normalize_gen_kwargs(requests[indices[0]].args[1])
                stops = [stop for stop in options.pop("until") if stop]
                options["max_new_tokens"] = options.pop("max_gen_toks")
                prompts = [self._prompt(requests[index].args[0], options["max_new_tokens"]) for index in indices]
                for batch in batches(list(map(len, prompts)), self.batch_size, self.model.backend):
                    written = self._write(batch.pad(prompts), batch.mask(prompts), stops, options)
                    for row, text in zip(batch.indices, written, strict=False):
                        texts[indices[row]] = text
                        self.cache_hook.add_partial("generate_until", requests[indices[row]].args, text)
                        bar.update()
        return texts

    def _fitted(self, context: list[int], continuation: list[int]) -> tuple[list[int], list[int]]:
        """The pair without as much of the context's beginning as does not fit."""
        if len(continuation) > self.max_length:
            raise InputError(f"A continuation has {len(continuation)} tokens, but max_length is {self.max_length}.")
        room = self.max_length + 1 - len(continuation) if self.backend == "causal" else self.max_length
        return context[-room:] or [self.prefix_token_id], continuation

    def _prompt(self, text: str, new_tokens: int) -> list[int]:
        room = self.max_length - new_tokens if self.backend == "causal" else self.max_length
        if room < 1:
            raise InputError(f"{new_tokens} new tokens leave no room in {self.max_length}; lower max_gen_toks.")
        return self.tok_encode(text)[-room:] or [self.prefix_token_id]

    def _write(self, ids: np.ndarray, mask: np.ndarray, stops: list[str], options: dict[str, Any]) -> list[str]:
        """Generates until every row has ended or holds a stop string."""
        configured = self.model.origin.generation_config.get("eos_token_id", [])
        ends = sorted({*np.ravel(configured).tolist(), self.eot_token_id} - {None})
        # The harness makes its runs repeatable by seeding NumPy's global generator.
        options = {"eos_token_id": ends, "seed": np.random.randint(2**31), **options}
        tokens, texts = np.zeros((len(ids), 0), np.int32), [""] * len(ids)
        for chunk in stream(self.model, ids, mask, **options):
            tokens = np.concatenate([tokens, chunk], axis=1)
            is_over = np.isin(tokens, options["eos_token_id"]).cumsum(1) > 0
            rows = [row[~over].tolist() for row, over in zip(tokens, is_over, strict=True)]
            texts = [self.tokenizer.decode(row, skip_special_tokens=True) for row in rows]
            if all(over[-1] or any(stop in text for stop in stops) for over, text in zip(is_over, texts, strict=True)):
                break
        return [_helpers.postprocess_generated_text(text, stops, None) for text in texts]


_registry.register_model("jquant")(HarnessModel)

if __name__ == "__main__":
    try:
        require("lm_eval.__main__", "The harness").cli_evaluate()
    except JQuantError as error:
        sys.exit(f"jquant: {error}")
