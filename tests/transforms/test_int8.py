import copy
import ctypes
import gc
import os
import shutil

import pytest
import torch
from torch import nn

import thunderlab
from tests.support import kernels
from thunderlab.executors.gemm import int8_copies
from thunderlab.executors.native import page_table


@pytest.fixture(params=["tracked", "untracked"])
def is_tracked(request, monkeypatch):
    """Untracked is an older kernel, or a container that forbids userfaultfd."""
    if request.param == "untracked":
        monkeypatch.setattr(page_table, "track_writes", lambda *_: False)
        monkeypatch.setattr(page_table, "is_unwritten", lambda *_: False)
    elif page_table._userfaultfd() is None:
        pytest.skip("this system cannot track writes")
    return request.param == "tracked"


def rounded(matrix):
    scales = matrix.float().abs().amax(1, keepdim=True) / 127
    return torch.where(scales == 0, 0, (matrix.float() / scales).round() * scales)


def reference(layer, x):
    bias = None if layer.bias is None else layer.bias.double()
    return nn.functional.linear(x.double(), rounded(layer.weight).double(), bias).to(x.dtype)


def int8(function, **options):
    return thunderlab.jit(function, transforms=["int8"], fallback=False, **options)


def int8_kernels(fast):
    return [kernel for kernel in kernels(fast, "gemm") if "int8" in kernel.name]


@pytest.mark.parametrize("rows", [(), (1,), (2,), (3,), (2, 2), (5,), (2, 201)])
@pytest.mark.parametrize(("depth", "width"), [(64, 64), (801, 37), (19, 333), (5000, 1)])
@torch.no_grad()
def test_the_kernel_multiplies_by_the_rounded_weight(rows, depth, width):
    layer = nn.Linear(depth, width, bias=depth != 64)
    layer.weight[width // 2 :: 50] *= width > 1
    before, fast = layer.weight.clone(), int8(layer)
    for _ in range(2):
        x = torch.randn(*rows, depth)
        torch.testing.assert_close(fast(x), reference(layer, x))
    assert len(int8_kernels(fast)) == 1
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("executors", [None, ["torch"]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@torch.no_grad()
def test_each_dtype_and_path_with_a_strided_input(dtype, executors):
    layer = nn.Linear(80, 70, dtype=dtype)
    fast = int8(layer, executors=executors)
    for _ in range(2):
        x = torch.randn(80, 6, dtype=dtype).T[::2]
        torch.testing.assert_close(fast(x), reference(layer, x))
    assert len(int8_kernels(fast)) == (executors is None)


@pytest.mark.filterwarnings("ignore:thunderlab fuses nothing")
@torch.no_grad()
def test_without_a_compiler_torch_gives_the_same(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    layer, x = nn.Linear(80, 70), torch.randn(3, 80)
    fast = int8(layer)
    torch.testing.assert_close(fast(x), reference(layer, x))
    assert not int8_kernels(fast)


@pytest.mark.parametrize("executors", [None, ["torch"]])
@torch.no_grad()
def test_a_row_that_is_not_finite_gives_nan(executors):
    layer = nn.Linear(64, 64)
    layer.weight[3, 5], layer.weight[9, 0] = torch.nan, torch.inf
    result = int8(layer, executors=executors)(torch.randn(64))
    assert result.isnan().nonzero().flatten().tolist() == [3, 9]


@torch.no_grad()
def test_only_large_parameters_are_rounded():
    def products(x, plain, small, large):
        return x @ plain, x @ small, x @ (large * 2), x @ large[:, 64:]

    small, large = nn.Parameter(torch.randn(64, 8)), nn.Parameter(torch.randn(64, 128))
    arguments = torch.randn(3, 64), torch.randn(64, 64), small, large
    fast = int8(products)
    *exact, last = fast(*arguments)
    torch.testing.assert_close(exact, products(*arguments)[:3])
    torch.testing.assert_close(last, arguments[0] @ rounded(large[:, 64:].T).T)
    assert len(int8_kernels(fast)) == 1


@torch.no_grad()
def test_under_torch_autocast_the_stored_weight_is_rounded():
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(2, 64)
    fast = int8(layer)
    with torch.autocast("cpu"):
        result = fast(x)
    torch.testing.assert_close(result, reference(layer, x.bfloat16()))
    assert int8_kernels(fast)


def fused_step(layer):
    layer.weight.grad = torch.randn_like(layer.weight)
    torch.optim.AdamW([layer.weight], lr=0.1, fused=True).step()


def fused_step_of_one_row(layer):
    layer.weight.grad = torch.zeros_like(layer.weight).index_fill_(0, torch.tensor(7), 1)
    torch.optim.SGD([layer.weight], lr=0.1, fused=True).step()


def offload_and_reload(layer):
    storage, changed = layer.weight.untyped_storage(), layer.weight.clone()
    changed[7, 7] = 3
    storage.resize_(0)
    storage.resize_(changed.nbytes)
    layer.weight.data.copy_(changed)


def grow_the_storage(layer):
    layer.weight.data.resize_(200, 128)[7, 7] = 3


def read_from_a_pipe(layer):
    source, sink = os.pipe()
    os.write(sink, torch.full((128,), 3.0).numpy().tobytes())
    assert os.readv(source, [layer.weight.detach().numpy()[50]]) == 512
    os.close(source), os.close(sink)


CHANGES = {
    "offloaded and reloaded": offload_and_reload,
    "a larger storage": grow_the_storage,
    "by a system call": read_from_a_pipe,
    "one element": lambda layer: layer.weight[7, 7].fill_(3),
    "through data": lambda layer: layer.weight.data.mul_(2),
    "through numpy": lambda layer: layer.weight.detach().numpy().__imul__(2),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(96, 128)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(96, 128))),
    "state dict": lambda layer: layer.load_state_dict(nn.Linear(128, 96).state_dict()),
    "fused optimizer": fused_step,
    "one row by a fused optimizer": fused_step_of_one_row,
    "one element through data": lambda layer: layer.weight.data[7, 7].fill_(3),
    "one element through numpy": lambda layer: layer.weight.detach().numpy()[7, 7:8].fill(3),
    "one element once shared": lambda layer: layer.share_memory().weight.data[7, 7].fill_(3),
    "by a compiled update": lambda layer: thunderlab.jit(torch.Tensor.neg_)(layer.weight.data),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_weight_is_seen_at_once(change, is_tracked):
    layer, x = nn.Linear(128, 96), torch.randn(2, 128)
    fast = int8(layer)
    before = fast(x)
    CHANGES[change](layer)
    torch.testing.assert_close(fast(x), reference(layer, x))
    assert not torch.allclose(before, fast(x))
    assert thunderlab.cache_misses(fast) == 1


def from_a_file(layer, folder):
    torch.save(layer.state_dict(), folder / "weights.pt")
    layer.load_state_dict(torch.load(folder / "weights.pt", mmap=True), assign=True)
    return layer.weight.detach().numpy()


def from_an_array(layer, folder):
    array = layer.weight.detach().numpy().copy()
    layer.weight.data = torch.from_numpy(array)
    return array


EARLIER_ALIASES = {
    "data": lambda layer, _: layer.weight.data,
    "numpy": lambda layer, _: layer.weight.detach().numpy(),
    "dlpack": lambda layer, _: torch.from_dlpack(layer.weight.requires_grad_(False)),
    "from numpy": from_an_array,
    "mapped": from_a_file,
    "shared": lambda layer, _: layer.share_memory().weight.data,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("alias", EARLIER_ALIASES)
@torch.no_grad()
def test_a_write_through_an_earlier_alias_is_seen_at_once(alias, tmp_path, is_tracked):
    layer, x = nn.Linear(128, 96), torch.randn(2, 128)
    array, fast = EARLIER_ALIASES[alias](layer, tmp_path), int8(layer)
    for row in (7, 50):
        for _ in range(4):
            fast(x)
        array[row, 7] = 3
        torch.testing.assert_close(fast(x), reference(layer, x))


@pytest.mark.parametrize("is_mapped", [False, True])
@torch.no_grad()
def test_an_unchanged_weight_is_not_read(is_mapped, monkeypatch, tmp_path, is_tracked):
    if not (is_mapped or is_tracked):
        pytest.skip("only its checksums can show that it is unchanged")
    if is_mapped and not os.path.exists("/proc/self/pagemap"):
        pytest.skip("there is no page table to read")
    layer, index = nn.Linear(64, 96), torch.tensor([3, 5])
    if is_mapped:
        from_a_file(layer, tmp_path)

    def tied(index):
        return layer(nn.functional.embedding(index, layer.weight).tanh()) @ layer.weight

    fast = int8(tied)
    for _ in range(4):
        before = fast(index)
    with monkeypatch.context() as patched:
        patched.setattr(int8_copies.Copies, "_checksums", None)
        patched.setattr(int8_copies, "_in_strips", None)
        assert torch.equal(fast(index), before)
    layer.weight.data[50, 7] = 3  # Both views on it have to notice.
    hidden = reference(layer, layer.weight[index].tanh())
    torch.testing.assert_close(fast(index), hidden @ rounded(layer.weight.T).T)


@pytest.mark.parametrize("place", [(0, 0), (300, 511), (516, 1030)])
@torch.no_grad()
def test_a_write_to_a_raw_address_is_seen_at_once(place):
    layer, x = nn.Linear(1031, 517), torch.randn(1031)
    fast, element = int8(layer), ctypes.c_float.from_address(layer.weight[place].data_ptr())
    for value in (3, -3):
        for _ in range(3):
            fast(x)
        element.value = value
        torch.testing.assert_close(fast(x), reference(layer, x))


@torch.no_grad()
def test_a_write_through_another_mapping_is_seen_at_once(tmp_path):
    layer, x, size = nn.Linear(128, 96), torch.randn(128), 96 * 128
    ours, theirs = (torch.from_file(str(tmp_path / "w"), shared=True, size=size) for _ in range(2))
    layer.weight.data = ours.view(96, 128).copy_(layer.weight)
    fast = int8(layer)
    for place in (5000, 6000, 7000):
        theirs[place] = 3
        torch.testing.assert_close(fast(x), reference(layer, x))


@torch.no_grad()
def test_a_weight_without_its_storage_is_refused():
    layer, x = nn.Linear(128, 96), torch.randn(128)
    fast = int8(layer)
    fast(x), fast(x)
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        fast(x)


@pytest.mark.filterwarnings("ignore:.*fork")
@torch.no_grad()
def test_a_forked_process_sees_its_own_writes():
    layer, x = nn.Linear(128, 96), torch.randn(128)
    fast = int8(layer)
    before, _ = fast(x), fast(x)
    if (child := os.fork()) == 0:
        status = 1
        try:
            torch.set_num_threads(1)
            for row in (40, 50):
                layer.weight.data[row, 7] = 3
                torch.testing.assert_close(fast(x), reference(layer, x))
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(fast(x), before)


@torch.inference_mode()
def test_a_weight_made_in_inference_mode():
    layer, x = nn.Linear(64, 64), torch.randn(64)
    fast = int8(layer)
    fast(x)
    layer.weight[5, 5] = 3
    torch.testing.assert_close(fast(x), reference(layer, x))


@torch.no_grad()
def test_a_copy_is_made_once_and_dies_with_its_weight(monkeypatch):
    made, pack = [], int8_copies._in_strips
    monkeypatch.setattr(int8_copies, "_in_strips", lambda w: made.append(1) or pack(w))
    gc.collect()
    others = len(int8_copies._copies)
    layers, fast = [nn.Linear(64, 64), nn.Linear(64, 64)], int8(lambda layer, x: layer(x))
    for rows in (1, 9, 1):
        x = torch.randn(rows, 64)
        for index in range(2):
            torch.testing.assert_close(fast(layers[index], x), reference(layers[index], x))
    assert len(made) == len(int8_copies._copies) - others == 2
    layers.clear()
    gc.collect()
    assert len(int8_copies._copies) == others


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_are_those_of_the_rounded_model(create_graph):
    model = nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64))
    twin, fast = copy.deepcopy(model), int8(model)
    for layer in twin[::2]:
        layer.weight.data = rounded(layer.weight.data)
    for _ in range(2):
        x = torch.randn(5, 64, requires_grad=True)
        ours, theirs = (
            torch.autograd.grad(
                m(x).square().sum(), [x, *m.parameters()], create_graph=create_graph
            )
            for m in (fast, twin)
        )
        torch.testing.assert_close(ours, theirs)
    assert len(int8_kernels(fast)) == 2


@torch.no_grad()
def test_one_compilation_serves_any_number_of_rows():
    layer = nn.Linear(80, 70)
    fast = int8(layer, dynamic=True)
    for rows in (3, 2, 17, 400):
        x = torch.randn(rows, 80)
        torch.testing.assert_close(fast(x), reference(layer, x))
    assert thunderlab.cache_misses(fast) == len(int8_kernels(fast)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["clang", "gcc -march=haswell", "gcc -march=x86-64"])
def test_other_compilers_and_vector_widths(compiler, monkeypatch):
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not shutil.which(compiler.split()[0]) or ("-march" in compiler and not has_avx2):
        pytest.skip(f"{compiler} cannot be used here")
    monkeypatch.setenv("CC", compiler)
    for rows in (1,), (3,), (2, 201):
        test_the_kernel_multiplies_by_the_rounded_weight(rows, 801, 37)
        test_the_kernel_multiplies_by_the_rounded_weight(rows, 19, 333)
    test_a_write_to_a_raw_address_is_seen_at_once((516, 1030))


@pytest.mark.filterwarnings("error")
@torch.no_grad()
def test_products_of_one_input_share_a_call_but_not_their_changes():
    layers = [nn.Linear(128, width, bias=width != 48) for width in (33, 48, 200)]
    fast = int8(lambda x: [layer(x).clone() for layer in layers])
    for rows in (1, 1, 7):
        x = torch.randn(rows, 128)
        torch.testing.assert_close(fast(x), [reference(layer, x) for layer in layers])
        layers[1].weight.data.neg_()
    assert len(int8_kernels(fast)) == 1
