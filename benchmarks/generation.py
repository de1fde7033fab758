"""Times refilling against fixed batches, and speculation against plain decoding. Rivals take turns, after compiling.

python -m benchmarks.generation queue
python -m benchmarks.generation lookup
python -m benchmarks.generation assistant
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import transformers
import typer

import jquant
from jquant.generation import generate_many

_SMALL, _LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
_CODE = '''def read_scores(path):
    """Reads one name and one score from each line."""
    scores = {}
    with open(path, encoding="utf-8") as lines:
        for number, line in enumerate(lines, start=1):
            name, _, value = line.strip().partition(",")
            if not name or not value:
                raise ValueError(f"Line {number} needs a name and a score.")
            scores[name] = scores.get(name, 0) + float(value)
    return dict(sorted(scores.items(), key=lambda item: -item[1]))
'''
_TASKS = {
    "copying": f"Rename the function to load_scores, and change nothing else.\n\n```python\n{_CODE}```",
    "story": "Write a story about a lighthouse keeper who receives a letter.",
    "explanation": "Explain why the seasons change.",
}

app = typer.Typer(add_completion=False, help=__doc__)


@app.command()
def queue(
    model: str = _SMALL, quantize: str = "int8", prompts: int = 200, batch_size: int = 16, rounds: int = 3
) -> None:
    """Prompts of 8 to 48 random tokens, with log-normal numbers of new tokens: 40 in the median, and 4 to 200."""
    loaded, random = jquant.load(model, quantize=quantize), np.random.default_rng(0)
    ids = [random.integers(100, 10_000, length) for length in random.integers(8, 49, prompts)]
    limits = random.lognormal(np.log(40), 0.8, prompts).clip(4, 200).astype(int).tolist()

    def refilled() -> list[list[int]]:
        items = ({"input_ids": ids[index], "max_new_tokens": limits[index]} for index in range(prompts))
        results = generate_many(loaded, items, batch_size=batch_size, eos_token_id=[])
        return [np.asarray(result.sequences)[0, len(row) :].tolist() for row, result in zip(ids, results, strict=False)]

    def fixed() -> list[list[int]]:
        """A batch lasts as long as its longest answer. Prompts are sorted by length, to spare padding."""
        order = sorted(range(prompts), key=lambda index: len(ids[index]))
        answers: dict[int, np.ndarray] = {}
        for start in range(0, prompts, batch_size):
            chosen = order[start : start + batch_size]
            padded, mask = _padded([ids[index] for index in chosen])
            most = max(limits[index] for index in chosen)
            sequences = jquant.generate(loaded, padded, mask, max_new_tokens=most, eos_token_id=[]).sequences
            answers |= dict(zip(chosen, np.asarray(sequences)[:, -most:], strict=True))
        return [answers[index][: limits[index]].tolist() for index in range(prompts)]

    print(f"{prompts} prompts, {sum(map(len, ids))} tokens in and {sum(limits)} out")
    _race({"fixed batches": fixed, "refilled": refilled}, rounds)


@app.command()
def lookup(model: str = _LARGER, quantize: str = "int8", guesses: int = 10, tokens: int = 128, rounds: int = 5) -> None:
    _speculation(model, quantize, {"prompt_lookup_num_tokens": guesses}, tokens, rounds)


@app.command()
def assistant(
    model: str = _LARGER,
    quantize: str = "int8",
    draft: str = _SMALL,
    guesses: int = 4,
    tokens: int = 128,
    rounds: int = 5,
) -> None:
    options = {"assistant_model": jquant.load(draft, quantize="int4"), "num_assistant_tokens": guesses}
    _speculation(model, quantize, options, tokens, rounds)


def _speculation(model: str, quantize: str, options: Mapping[str, Any], tokens: int, rounds: int) -> None:
    loaded = jquant.load(model, quantize=None if quantize == "none" else quantize)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def answer(text: str, **options: Any) -> Callable[[], list[list[int]]]:
        messages = [{"role": "user", "content": text}]
        inputs: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="np")
        return lambda: jquant.generate(loaded, **inputs, max_new_tokens=tokens, **options).sequences.tolist()

    for name, text in _TASKS.items():
        print(name)
        _race({"plain": answer(text), "guessing": answer(text, **options)}, rounds)


def _race(rivals: Mapping[str, Callable[[], list[list[int]]]], rounds: int) -> None:
    first, second = (run() for run in rivals.values())
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    ratios = [before / after for before, after in zip(*seconds.values(), strict=True)]
    times = ", ".join(f"{name} {statistics.median(each):.2f} s" for name, each in seconds.items())
    same = sum(one == other for one, other in zip(first, second, strict=True))
    print(
        f"  {times}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{same} of {len(first)} with the same tokens"
    )


def _padded(rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    width = max(map(len, rows))
    padded = np.stack([np.pad(row, (width - len(row), 0), constant_values=-1) for row in rows])
    return padded, padded >= 0


if __name__ == "__main__":
    app()
