import dataclasses
import json
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a model came from, and the settings that came with it. None of it changes the arithmetic.

    Attributes:
        source: a Hub name or an absolute folder, which also holds the tokenizer; None if there are no files.
        generation_json: the checkpoint's generation config, as text so that it can be hashed.
        config_json: its config.json, likewise.
    """

    source: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    family: str | None = None
    generation_json: str = "{}"
    config_json: str = "{}"

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self.config_json)

    @property
    def generation_config(self) -> dict[str, Any]:
        return json.loads(self.generation_json)
