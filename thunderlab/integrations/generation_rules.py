"""Unrolled, `generate` would be one trace for each length of text, so capture stops before it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.vm.rule_tables import instead_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


@instead_of("transformers.generation.utils", "GenerationMixin.generate")
def enters_generate(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    advice = "Nothing need change: prefill and decode are compiled."
    raise GraphBreak("the loop of `generate` runs natively", advice, kind="wrapper")
