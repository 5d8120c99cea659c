"""The text of a script that runs some traces."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import functools
import inspect
import io
import tokenize
from collections.abc import Iterable, Sequence

import torch

from thunderlab.executors.custom.operators import Matched, MatchedBackward
from thunderlab.ir import Kernel, Kind, Node, Trace, Value, as_comment
from thunderlab.ir.symbolic.bindings import Sizes, concrete, read_sizes, symbols_in
from thunderlab.ops.state import READ_SIZE
from thunderlab.report.profile.profiling_run import precision_of
from thunderlab.report.scripts import support
from thunderlab.report.scripts.definitions import Definitions, NotPortable
from thunderlab.report.scripts.redaction import uses_numbers_read, without_data

_MATCHES = Matched, MatchedBackward
_MADE_UP_NUMBERS = (
    "# The program read numbers from tensors, so those that its source does not spell are made\n"
    "# up here, and kernels run in torch. `real_inputs=True` keeps both."
)
_OWN_NAMES = ("INPUTS", "SIZES", "main", "inputs", "outputs", "saved", "math", "types", "functools")


@functools.cache
def _support() -> tuple[set[str], str]:
    """Its imports, and the rest of its text."""
    text = inspect.getsource(support)
    imports = [s for s in ast.parse(text).body if isinstance(s, ast.Import | ast.ImportFrom)]
    rest = text.splitlines()[imports[-1].end_lineno :]
    flags = f"C_FLAGS = {' '.join(support.C_FLAGS)!r}.split()"  # in place of the last import
    return set(map(ast.unparse, imports[1:-1])), "\n".join([flags, *rest]).strip()


def form_of(value: Value, sizes: Sizes) -> str:
    kind = concrete(value.tensor_type, sizes)
    return f"({kind.shape}, {kind.strides}, {kind.dtype}, {str(kind.device)!r})"


def _long_string(text: str) -> str:
    is_plain = '"""' not in text and text.replace("\n", "").isprintable()
    return f'r"""\n{text}\n"""' if is_plain else repr(text)


def _renamed(text: str, names: dict[str, str]) -> str:
    lines = text.split("\n")
    tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
    for at in reversed(range(1, len(tokens) - 1)):
        before, token, after = tokens[at - 1 : at + 2]
        is_keyword_argument = after.string == "=" and after.start == token.end
        if token.string in names and before.string != "." and not is_keyword_argument:
            (row, start), (_, end) = token.start, token.end
            lines[row - 1] = lines[row - 1][:start] + names[token.string] + lines[row - 1][end:]
    return "\n".join(lines)


class Script:
    """Made-up inputs would fail the checks of values, which go unless `has_real_inputs`.

    So do the user's strings, and the numbers that `captured` may have taken from tensors.
    """

    def __init__(self, captured: Trace, sizes: Sizes, has_real_inputs: bool) -> None:
        self._all_sizes = sizes
        self._has_real_inputs = has_real_inputs
        self._hides_numbers = not has_real_inputs and uses_numbers_read(captured)
        self._definitions = Definitions(sizes)
        self._definitions.stand_in(read_sizes, "_read_sizes")
        self._taken = {*dir(builtins), *dir(support), *_OWN_NAMES}
        self._bound: dict[tuple[str, str], str] = {}  # By a trace's name and its expression.
        self._kernels: dict[int, str] = {}
        self._sizes: dict[str, int] = {}
        self._blocks: list[str] = []

    def function(self, trace: Trace) -> str:
        """Define `trace`, after all that it calls. Returns its name."""
        nodes = list(filter(self._runs, trace.nodes))
        if not self._has_real_inputs:
            nodes = [without_data(node, numbers=self._hides_numbers) for node in nodes]
        trace = dataclasses.replace(trace, nodes=tuple(nodes))
        self._sizes |= {s.name: self._all_sizes[s.name] for s in symbols_in(list(trace.nodes))}
        kernels = {id(n.op.run): n.op for n in trace.nodes if isinstance(n.op, Kernel)}
        matches = {id(n.op.run): n.op for n in trace.nodes if isinstance(n.op, _MATCHES)}
        listing, names, bindings = trace.listing(), {}, []
        for name, item in listing.namespace.items():
            if item is torch:
                continue
            kernel = kernels.get(id(item))
            try:
                if kernel:
                    text = self._kernel(kernel)
                elif id(item) in matches:
                    text = self._match(matches[id(item)])
                else:
                    text = self._definitions.expression(item, name)
            except NotPortable as error:
                raise ValueError(f"`{name}` cannot run without thunderlab: {error}") from None
            if text.isidentifier() and name in self._taken and (kernel or text.startswith("_")):
                self._bound.setdefault((name, text), text)
            if (name, text) not in self._bound:
                self._bound[name, text] = self._claim(name)
                bindings.append(f"{self._bound[name, text]} = {text}")
            names[name] = self._bound[name, text]
        names[listing.function_name] = function = self._claim(listing.function_name)
        self._blocks += ["\n".join(bindings), _renamed(listing.text, names).strip()]
        return function

    def _runs(self, node: Node) -> bool:
        if node.op.kind is not Kind.CHECK or node.outputs:
            return True
        return self._has_real_inputs and node.op is not READ_SIZE

    def _claim(self, name: str) -> str:
        own = self._definitions.fresh(name) if name in self._taken else name
        self._taken.add(own)
        return own

    def _match(self, op: Matched | MatchedBackward) -> str:
        """The pattern stands in for the user's own kernel, which may depend on anything."""
        forward = op if isinstance(op, Matched) else op.forward
        pattern = self.function(dataclasses.replace(forward.region, name=f"{forward.name}_pattern"))
        if isinstance(op, Matched):
            return f"lambda *tensors: (*{pattern}(*tensors),{' None' * op.saves})"
        counts = len(forward.types), len(forward.region.inputs)
        return f"pattern_gradients({pattern}, {counts[0]}, {counts[1]}, {op.positions})"

    def _kernel(self, kernel: Kernel) -> str:
        """Repeated layers share one."""
        arguments = getattr(kernel.run, "c_arguments", None)
        if (shared := id(arguments or kernel.run)) in self._kernels:
            return self._kernels[shared]
        region = kernel.region
        name = self.function(dataclasses.replace(region, name=f"{kernel.name}_in_torch"))
        if arguments is None or self._hides_numbers:
            for language, text in () if self._hides_numbers else kernel.sources.items():
                label = self._definitions.fresh(f"{kernel.name}_{language}")
                self._blocks.append(f"{label} = {_long_string(text)}")
        else:
            source = kernel.sources.get("c helpers", "") + kernel.sources["c"]
            outputs = [value for value in region.outputs if value is not None]
            forms = (
                ", ".join(form_of(v, self._all_sizes) for v in values)
                for values in (region.inputs, outputs)
            )
            tolerance = max(1e-4, 4 * torch.finfo(precision_of(region)).eps)
            parts = [repr(kernel.name), name, _long_string(source), "([{}], [{}])".format(*forms)]
            # Compilations share a built kernel, whose symbols hold the sizes of the first.
            parts += map(repr, (*concrete(arguments, Sizes(self._sizes)), tolerance))
            name = self._definitions.fresh(kernel.name)
            self._blocks.append(
                "\n".join([f"{name} = CKernel(", *(f"    {p}," for p in parts), ")"])
            )
        self._kernels[shared] = name
        return name

    def text(
        self, title: str, inputs: Sequence[Value], data: str | None, body: Iterable[str]
    ) -> str:
        """`body` takes `inputs` to `outputs`. The file `data`, beside the script, holds them."""
        imports, support_text = _support()
        imports = imports | {f"import {name}" for name in self._definitions.imports}
        if self._sizes:
            imports.add("import operator")
        lines = [
            f"    {'None' if value.type is None else form_of(value, self._all_sizes)},"
            + (f"  # {as_comment(value.name)}" if value.name else "")
            for value in inputs
        ]
        if data is None:
            loading = "[None if form is None else made_up(form) for form in INPUTS]"
        else:
            loading = f"torch.load(os.path.join(os.path.dirname(__file__), {data!r}))"
        main = ["torch.manual_seed(0)", f"inputs = {loading}", *body, "return outputs"]
        blocks = [
            f"# {as_comment(title)}\n# thunderlab wrote this with torch {torch.__version__}. "
            "It needs only torch.\n\n" + "\n".join(sorted(imports, key=lambda i: (i[0] == "f", i))),
            _MADE_UP_NUMBERS if self._hides_numbers else "",
            support_text,
            *self._reading_of_sizes(),
            *self._definitions.blocks,
            *self._blocks,
            "# Shape, strides, dtype and device.\nINPUTS = [\n{}\n]".format("\n".join(lines)),
            "@torch.no_grad()\ndef main():\n" + "\n".join(f"    {line}" for line in main),
            'if __name__ == "__main__":\n    finish(main())',
        ]
        return "\n\n\n".join(filter(None, blocks)) + "\n"

    def _reading_of_sizes(self) -> list[str]:
        reader = "def _read_sizes(*names):\n    return operator.itemgetter(*names)(SIZES)"
        return [f"SIZES = {self._sizes}", reader] if self._sizes else []
