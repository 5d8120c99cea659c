import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from thunderlab.ir import (
    ShapeEnv,
    Sizes,
    concrete,
    divides,
    for_each_size,
    greatest,
    guard_equal,
    least,
    surely_at_most,
    text_of,
)

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
QUESTIONS = [operator.lt, operator.le, operator.gt, operator.ge, guard_equal]
trees = st.recursive(
    st.sampled_from(["a", "b", "k"]) | st.integers(-4, 8),
    lambda parts: st.tuples(st.sampled_from(ARITHMETIC), parts, parts),
    max_leaves=6,
)
values = st.fixed_dictionaries(
    {"a": st.integers(1, 6), "b": st.integers(1, 6), "k": st.integers(-4, 4)}
)


def evaluate(tree, scope):
    if isinstance(tree, tuple):
        return tree[0](evaluate(tree[1], scope), evaluate(tree[2], scope))
    return scope.get(tree, tree)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(trees, trees, st.sampled_from(QUESTIONS), values, st.lists(values, min_size=8, max_size=8))
def test_answers_hold_wherever_the_constraints_do(left, right, question, first, others):
    shape_env = ShapeEnv()
    symbols = {n: shape_env.symbol(n, v, low=None if n == "k" else 1) for n, v in first.items()}
    try:
        evaluate(left, first), evaluate(right, first)
    except ZeroDivisionError:
        return
    formula = evaluate(left, symbols)
    answer = question(formula, evaluate(right, symbols))
    assert shape_env.hold(first)
    for scope in [first, *others]:
        try:
            expected = evaluate(left, scope), evaluate(right, scope)
        except ZeroDivisionError:
            continue
        if shape_env.hold(scope):
            assert answer == question(*expected)
            assert (
                concrete(formula, Sizes(scope)) == expected[0] == eval(text_of(formula), {}, scope)
            )
            assert least(formula) <= expected[0] <= greatest(formula)


def test_what_ranges_settle_adds_no_constraint():
    shape_env = ShapeEnv()
    batch, seq = shape_env.symbol("batch", 2, low=1), shape_env.symbol("seq", 64, low=1)
    before = shape_env.version
    assert batch * seq * 8 >= seq * 8 > 0
    assert batch * (seq + 1) * 6 // (2 * seq + 2) == 3 * batch
    assert divides(seq, batch * seq) and not divides(2, seq) and not surely_at_most(batch, seq)
    assert seq != 5
    assert shape_env.version == before


def test_a_plain_use_pins_and_an_equality_is_solved():
    shape_env = ShapeEnv()
    mask, past = shape_env.symbol("mask", 9, low=1), shape_env.symbol("past", 8, low=1)
    assert mask == past + 1
    assert text_of(shape_env.simplified(2 * mask)) == "2 * past + 2"
    assert len(range(past)) == 8
    assert {"past == 8", "mask == past + 1"} <= set(map(str, shape_env))


def test_preparation_is_remembered_by_size():
    seq, made = ShapeEnv().symbol("seq", 3, low=1), []
    prepared = for_each_size((seq, 2 * seq), lambda shape: made.append(shape) or shape)
    for length in (4, 5, 4):
        with Sizes(seq=length):
            assert prepared() == (length, 2 * length)
    assert made == [(4, 8), (5, 10)]
