"""Answers the common calls of a transformers tokenizer from a record of it, without importing transformers.

The record holds what transformers made of a checkpoint's files. Anything that it cannot answer goes to the real
tokenizer, which is loaded then.
"""

import contextlib
import dataclasses
import datetime
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tokenizers

_SPECIAL_TOKENS = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_VALUES = (
    *("all_special_ids", "chat_template", "is_fast", "model_input_names", "model_max_length", "name_or_path"),
    *("sanitize_control_tokens", "special_tokens_map", "split_special_tokens", "truncation_side"),
    *("clean_up_tokenization_spaces", *_SPECIAL_TOKENS, *(f"{name}_id" for name in _SPECIAL_TOKENS)),
)
# Each method of ours stands for these of transformers, so a class that overrides one of them answers for itself.
_ENCODING = ("__call__", "_encode_plus", "_convert_encoding", "set_truncation_and_padding", "_switch_to_input_mode")
_STANDS_FOR = {
    "__call__": _ENCODING,
    "encode": ("encode", *_ENCODING),
    "apply_chat_template": ("apply_chat_template", "get_chat_template", *_ENCODING),
    "decode": ("decode", "_decode"),
    "convert_ids_to_tokens": ("convert_ids_to_tokens",),
    "convert_tokens_to_string": ("convert_tokens_to_string",),
    "get_vocab": ("get_vocab",),
}
_SAMPLE = [{"role": "user", "content": " Où est-il ?\n"}]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """Attributes:
    backend: the `tokenizers` object, as JSON.
    names: all of the tokenizer's attributes.
    methods: those that it has unchanged from transformers' base class.
    """

    backend: str
    values: dict[str, Any]
    names: list[str]
    methods: list[str]

    @classmethod
    def of(cls, tokenizer: Any, base: type) -> "Record | None":
        """None for a tokenizer that does its work in Python, or that a sample shows to differ from its record."""
        if not isinstance(tokenizer, base):
            return None
        real: Any = tokenizer
        methods = [
            method
            for method, parts in _STANDS_FOR.items()
            if all(getattr(type(real), part, None) is getattr(base, part, None) for part in parts)
        ]
        # transformers makes up the attributes for special tokens as they are asked for.
        special = (*real.SPECIAL_TOKENS_ATTRIBUTES, "extra_special_tokens")
        names = [*dir(real), *(name + ending for name in special for ending in ("", "_id", "_ids"))]
        try:
            values = json.loads(json.dumps({name: getattr(real, name) for name in _VALUES}))
            record = cls(backend=real.backend_tokenizer.to_str(), values=values, names=names, methods=methods)
            # transformers goes first, so that a template which its sandbox refuses is never run in ours.
            return record if _sampled(real) == _sampled(QuickTokenizer(record, lambda: real)) else None
        except Exception:
            # The tokenizer works without a record, and its own errors come when it is used.
            return None


def _sampled(tokenizer: Any) -> list[Any]:
    encoded = dict(tokenizer(_SAMPLE[0]["content"], verbose=False))
    found = [encoded, tokenizer.decode(encoded["input_ids"], clean_up_tokenization_spaces=False)]
    if isinstance(tokenizer.chat_template, str):
        found.append(tokenizer.apply_chat_template(_SAMPLE, add_generation_prompt=True)["input_ids"])
    return found


class _UnrecordedError(Exception):
    pass


def _or_real(method: Callable[..., Any]) -> Callable[..., Any]:
    """Other arguments, and all errors, are left to the real tokenizer."""

    @functools.wraps(method)
    def call(self: "QuickTokenizer", *args: Any, **kwargs: Any) -> Any:
        if method.__name__ in self.record.methods:
            with contextlib.suppress(Exception):
                return method(self, *args, **kwargs)
        return getattr(self.real, method.__name__)(*args, **kwargs)

    return call


class QuickTokenizer:
    """It is read-only, and serves one thread."""

    def __init__(self, record: Record, load_real: Callable[[], Any]) -> None:
        self.record, self._load_real = record, load_real
        self.backend_tokenizer = tokenizers.Tokenizer.from_str(record.backend)
        self.backend_tokenizer.no_padding()
        self.backend_tokenizer.encode_special_tokens = record.values["split_special_tokens"]

    @functools.cached_property
    def real(self) -> Any:
        return self._load_real()

    def __getattr__(self, name: str) -> Any:
        if name in self.record.values:
            return self.record.values[name]
        if name in self.record.names:
            return getattr(self.real, name)
        raise AttributeError(name)

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size(with_added_tokens=True)

    @_or_real
    def __call__(
        self,
        text: str | list[str | tuple[str, str]],
        *,
        add_special_tokens: bool = True,
        truncation: bool | None = None,
        max_length: int | None = None,
        verbose: bool = True,
    ) -> dict[str, Any]:
        if not text or truncation not in (None, False, True) or bool(truncation) != (max_length is not None):
            raise _UnrecordedError
        if max_length is None:
            self.backend_tokenizer.no_truncation()
        else:
            self.backend_tokenizer.enable_truncation(max_length, direction=self.truncation_side)
        texts = [text] if isinstance(text, str) else text
        rows = self.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        fields = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}
        names = [name for name in fields if name in ("input_ids", *self.model_input_names)]
        found = {name: [getattr(row, fields[name]) for row in rows] for name in names}
        return {name: values[0] for name, values in found.items()} if isinstance(text, str) else found

    @_or_real
    def encode(self, text: str, *, add_special_tokens: bool = True, verbose: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise _UnrecordedError
        return self(text, add_special_tokens=add_special_tokens, verbose=verbose)["input_ids"]

    @_or_real
    def decode(
        self, ids: list[int], skip_special_tokens: bool = False, *, clean_up_tokenization_spaces: bool | None = None
    ) -> str:
        cleans = clean_up_tokenization_spaces
        if self.clean_up_tokenization_spaces if cleans is None else cleans:
            raise _UnrecordedError
        return self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    @_or_real
    def convert_ids_to_tokens(self, token: int) -> str | None:
        if not isinstance(token, int):
            raise _UnrecordedError
        return self.backend_tokenizer.id_to_token(token)

    @_or_real
    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self.backend_tokenizer.decoder.decode(tokens)

    @_or_real
    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab(with_added_tokens=True)

    @_or_real
    def apply_chat_template(
        self, messages: Sequence[dict[str, str]], *, add_generation_prompt: bool = False, return_dict: bool = True
    ) -> dict[str, Any]:
        is_plain = all(
            message.keys() == {"role", "content"} and all(type(value) is str for value in message.values())
            for message in messages
        )
        if not (messages and is_plain and return_dict) or self.sanitize_control_tokens:
            raise _UnrecordedError
        given = {"messages": list(messages), "add_generation_prompt": add_generation_prompt}
        text = _template(self.chat_template).render(tools=None, documents=None, **given, **self.special_tokens_map)
        return self(text, add_special_tokens=False)


@functools.cache
def _template(source: str) -> Any:
    """A template fails when it gets to something that transformers changes or forbids, and so goes to transformers."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from jinja2.utils import Namespace

    class PublicNamespace(Namespace):
        """Templates are untrusted, and a private name could replace one of Python's hooks."""

        def __init__(self, **values: Any) -> None:
            super().__init__()
            for name, value in values.items():
                self[name] = value

        def __setitem__(self, name: str, value: Any) -> None:
            if name.startswith("_"):
                raise _UnrecordedError
            super().__setitem__(name, value)

    def give_up(*_: Any, **__: Any) -> NoReturn:
        raise _UnrecordedError

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = give_up
    environment.globals.update(raise_exception=give_up, dict=give_up, namespace=PublicNamespace)
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return environment.from_string(source)
