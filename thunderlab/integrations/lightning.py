"""In a cell or a recorded run, a `LightningModule`'s steps are compiled as its calls would be.

A step often calls `self.forward` or several parts, and computes the loss itself. Module calls alone
would give many small programs, and leave the rest to eager.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from thunderlab.capture import is_capturing
from thunderlab.capture.breaks.tracker import side_exit
from thunderlab.capture.vm.frames import enter
from thunderlab.capture.vm.rule_tables import instead_of
from thunderlab.runtime import patches
from thunderlab.runtime.interception import Callee, current_handler, hand_over
from thunderlab.runtime.wrappers import is_jitted

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_METRICS = "torchmetrics.metric"
_METRIC_WRAPPERS = [f"Metric._wrap_{each}.<locals>.wrapped_func" for each in ("update", "compute")]
_LOGGING = "LightningModule.log", "LightningModule.log_dict"


@instead_of("lightning.pytorch.core.module", *_LOGGING)
@instead_of("pytorch_lightning.core.module", *_LOGGING)
def logs(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It works on the trainer's state, which is different at each step."""
    raise side_exit("Lightning logs a value")


@instead_of(_METRICS, "Metric.forward", "Metric.reset", *_METRIC_WRAPPERS)
def keeps_a_metric(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its checks of values and its growing state would have the model compiled again with it."""
    is_inside = any(each.globals.get("__name__") == _METRICS for each in capture.stack.frames)
    if is_inside or not capture.breaks.best_site():
        return enter(capture, function, args, kwargs)
    graph_break = side_exit("torchmetrics keeps a metric")
    graph_break.compiles_modules = False
    raise graph_break


def _compiles_whole(strategy: Any, name: str) -> bool:
    """A wrapper such as DDP's calls the step as a module's `forward`. A manual one has it all."""
    module = strategy.lightning_module
    is_manual = name == "training_step" and not module.automatic_optimization
    return strategy.model is module and not is_manual and not is_jitted(module)


def _intercepted(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def run_step(strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler = None if is_capturing() else current_handler()
        if handler is None or not _compiles_whole(strategy, name):
            return original(strategy, *args, **kwargs)
        module = strategy.lightning_module
        step, own = getattr(module, name), vars(module).get(name)
        callee = Callee(module, step, f"{type(module).__name__}.{name}", f"{name}()")

        def put_back() -> None:
            if vars(module).get(name) is compiled_step:
                del vars(module)[name]
                vars(module).update({} if own is None else {name: own})

        def compiled_step(*args: Any, **kwargs: Any) -> Any:
            put_back()
            return hand_over(handler, callee, args, kwargs)

        # The strategy sets the precision, and then looks the step up. Only it finds this one.
        vars(module)[name] = compiled_step
        try:
            return original(strategy, *args, **kwargs)
        finally:
            put_back()

    return run_step


steps = patches.lightning_steps(_intercepted)
