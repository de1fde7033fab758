"""The arguments that several commands share."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(help="A Hub name or a folder.")]
Quantize = Annotated[str | None, typer.Option(help="A scheme, such as int8 or int4. By default, none.")]
Dtype = Annotated[str | None, typer.Option(help="Of the arithmetic: float32, bfloat16 or float16.")]
Backend = Annotated[str, typer.Option(help="auto, cpu, gpu, tpu or reference.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Mesh = Annotated[
    str | None, typer.Option(help="Devices to spread the model over, such as model=4 or data=2,model=2 or fsdp=8.")
]
