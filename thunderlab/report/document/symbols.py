"""A compilation's symbols and what it assumes about them. Reading them adds no constraint."""

from __future__ import annotations

from thunderlab.ir import ShapeEnv, Sizes, Symbol, SymExpr, text_of
from thunderlab.ir.symbolic.shape_env import Constraint
from thunderlab.report import schema
from thunderlab.report.document.catalog import Catalog, without_local_paths


def _symbol(symbol: Symbol, sizes: Sizes) -> schema.Symbol:
    entry: schema.Symbol = {
        "name": symbol.name,
        "source": without_local_paths(symbol.source),
        "value": sizes[symbol.name],
        "from_data": symbol.unbacked,
    }
    if symbol in symbol.owner.solved:
        entry["equals"] = text_of(symbol.owner.simplified(SymExpr({(symbol,): 1})))
    return entry


def _pins(constraint: Constraint) -> bool:
    """`seq % 8 == 0` is an equality in one symbol too, but one with a quotient."""
    atoms = {atom for monomial in constraint.expr.terms for atom in monomial}
    return constraint.relation == "==" and [*map(type, atoms)] == [Symbol]


def _is_spent(constraint: Constraint) -> bool:
    """The lower bound that every size starts with says nothing once an equality has replaced it."""
    is_solved = all(each in each.owner.solved for each in constraint.expr.symbols)
    return is_solved and constraint.line is None and constraint.relation == ">="


def described(
    shape_env: ShapeEnv, sizes: Sizes, catalog: Catalog
) -> tuple[list[schema.Symbol], list[schema.Constraint]] | None:
    if not shape_env.symbols:
        return None
    listed: list[schema.Constraint] = [
        {"text": str(each), "line": catalog.line(each.line), "pins": _pins(each)}
        for each in shape_env
        if not _is_spent(each)
    ]
    listed.sort(key=lambda each: (not each["pins"], each["line"] is None))
    return [_symbol(each, sizes) for each in shape_env.symbols], listed
