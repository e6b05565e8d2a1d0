import io
import itertools
import os
import pickle
import shutil
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from platforms import WINDOWS, needs_links, only_windows, open_handles, windows_lacks
from small_models import assert_same, model, normal

import ggml_py as gg
from ggml_py.onnx.dtypes import DTYPE_NAMES, to_dtype
from ggml_py.onnx.loading import load, tensors

X, W = normal(2, 40), normal(40, 40, seed=1)
PRODUCT = "g (float[2,40] x) => (float[2,40] y) { y = MatMul(x, w) }"


def run(source, **feeds):
    return gg.InferenceSession(source, device="cpu").run(None, feeds)


def giving(tensor):
    proto = model("g () => (float w) {}")
    (proto.graph.initializer if isinstance(tensor, TensorProto) else proto.graph.sparse_initializer).append(tensor)
    return proto


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "")
    return content.getvalue()


@pytest.mark.parametrize("name", ["a model.onnx", "模型.ONNX", "no suffix", "model.json"])
def test_any_file_name(tmp_path, name):
    (tmp_path / name).write_bytes(model(PRODUCT, w=W).SerializeToString())
    assert_same(run(tmp_path / name, x=X), [X @ W])
    assert_same(run(str(tmp_path / name), x=X), [X @ W])


def test_the_file_may_be_overwritten_after_loading(tmp_path, device):
    onnx.save(model(PRODUCT, w=W), path := tmp_path / "model.onnx")
    session = gg.InferenceSession(path, device=device)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(session.run(None, {"x": X}), [X @ W])


@pytest.mark.parametrize("place", ["initializer", "constant", "branch", "function"])
def test_a_weight_is_read_once_into_an_aligned_array_of_its_own(tmp_path, place):
    weight = numpy_helper.from_array(normal(1 << 20), "w")
    proto = model(
        {
            "initializer": "g () => (float w) {}",
            "constant": "g () => (float w) { w = Constant<value = float {0}>() }",
            "branch": "g (bool c) => (float y) { y = If(c) <then_branch = t () => (float w) {}, "
            "else_branch = e () => (float v) { v = Cast<to = 1>(c) }> }",
            "function": "g () => (float a, float b) { a = local.F() b = local.F() }"
            '<domain: "local", opset_import: ["": 18]> F () => (w) { w = Constant<value = float {0}>() }',
        }[place]
    )
    if place in ("constant", "function"):
        (proto.functions or [proto.graph])[0].node[0].attribute[0].t.CopyFrom(weight)
    else:
        (proto.graph.node[0].attribute[0].g if place == "branch" else proto.graph).initializer.append(weight)
    onnx.save(proto, tmp_path / "model.onnx")
    tracemalloc.start()
    loaded = load(tmp_path / "model.onnx")
    (node,) = {array.node for array in loaded.body().constants.values()}
    assert tracemalloc.get_traced_memory()[1] < 1.1 * node.value.nbytes
    assert node.value.ctypes.data % 64 == 0
    np.testing.assert_array_equal(node.value, normal(1 << 20))
    node.value = None
    assert tracemalloc.get_traced_memory()[0] < 1 << 18
    tracemalloc.stop()


@pytest.mark.parametrize("number", DTYPE_NAMES, ids=TensorProto.DataType.Name)
def test_every_element_type_in_every_encoding(number):
    dtype = to_dtype(number)
    assert dtype == helper.tensor_dtype_to_np_dtype(number)
    for size in 0, 7, 20001:
        array = np.resize(["a", "é"] if dtype.hasobject else [1, 1, 0.5 if "float" in dtype.name else 0], size)
        array = array.astype(dtype)
        for tensor in numpy_helper.from_array(array, "w"), helper.make_tensor("w", number, [size], array):
            np.testing.assert_array_equal(run(giving(tensor))[0], array, strict=True)


def sparse(indices, shape):
    values = numpy_helper.from_array(np.float32([5, 6]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_tensors(indices):
    constant = model("g () => (float w) { w = Constant() }")
    constant.graph.node[0].attribute.append(helper.make_attribute("sparse_value", sparse(indices, [2, 3])))
    for proto in giving(sparse(indices, [2, 3])), constant:
        assert_same(run(proto), [np.float32([[0, 5, 0], [0, 0, 6]])])


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (TensorProto(name="w", data_type=1, dims=[3], raw_data=bytes(8)), "takes 12 bytes, and it has 8"),
        (TensorProto(name="w", data_type=1, dims=[1 << 40], raw_data=bytes(8000)), "and it has 8000"),
        (TensorProto(name="w", data_type=22, dims=[9], raw_data=bytes(4)), "takes 5 bytes"),
        (TensorProto(name="w", data_type=1, dims=[1 << 40], float_data=[1]), "do not fill"),
        (TensorProto(name="w", data_type=22, dims=[1 << 40], int32_data=[1]), "do not fill"),
        (TensorProto(name="w", data_type=8, dims=[2], string_data=[b"a"]), "do not fill"),
        (TensorProto(name="w", data_type=1, dims=[-1], float_data=[1]), "no tensor can have"),
        (TensorProto(name="w", data_type=1, dims=[1 << 40, 1 << 40, 0]), "no tensor can have"),
        (TensorProto(name="w", data_type=1, dims=[1] * 99, float_data=[1]), "more than 32 axes"),
        (TensorProto(name="w", data_type=2, dims=[1], int32_data=[256]), "uint8 cannot hold"),
        (TensorProto(name="w", dims=[1], float_data=[1]), "no element type"),
        (sparse([1, 6], [2, 3]), "within its shape"),
        (sparse([1], [2, 3]), "at indices of shape"),
        (sparse([1, 5], [1 << 20, 1 << 20]), "GiB"),
    ],
)
def test_bad_weights(tensor, message):
    with pytest.raises((gg.InvalidModel, gg.Unsupported), match=message) as caught:
        run(giving(tensor))
    assert "initializer 'w'" in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (zipped(), "PyTorch"),
        (pickle.dumps({}, 2), "pickle"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b'{"model": 1}', "JSON"),
        (b"\x08\x08", "no graph"),
        (model(PRODUCT, w=W).SerializeToString()[:3000], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_model_is_named(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(gg.InvalidModel, match=f"model.onnx' .*{message}"):
        run(tmp_path / "model.onnx")


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(Trap()))
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(Trap()))
    for name, open_it in itertools.product(["model.pt", "model.pkl"], [gg.InferenceSession, gg.GGUF]):
        with pytest.raises(gg.InvalidModel):
            open_it(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


def test_what_is_no_file(tmp_path):
    with pytest.raises(gg.FileNotFound, match=r"absent\.onnx"):
        run(tmp_path / "absent.onnx")
    pipe = tmp_path / "pipe.onnx"
    pipe.touch() if WINDOWS else os.mkfifo(pipe)
    with pytest.raises(gg.InvalidModel, match="not a regular file"):
        run(os.devnull if WINDOWS else pipe)
    with pytest.raises(gg.InvalidModel, match=r"is a folder; name one of \['pipe.onnx'\]"):
        run(tmp_path)
    with pytest.raises(gg.InvalidType, match="not int"):
        run(3)


def test_every_truncation_is_refused():
    proto = model(PRODUCT, w=W)
    del proto.opset_import[1:]
    content = proto.SerializeToString()
    for length in [*range(200), *range(len(content) - 200, len(content))]:
        with pytest.raises(gg.InvalidModel):
            run(content[:length], x=X)


def test_all_that_is_unsupported_is_one_error():
    proto = model(
        """g (float[2] x, bool c) => (float[2] y) {
        [first] a = Nonesuch(x)
        [second] b = Nonesuch(a)
        [foreign] d = some.vendor.Relu(b)
        [adorned] e = Relu<colour = 1>(d)
        [moded] f = Pad<mode = "mirror">(e, e)
        y = If(c) <then_branch = t () => (float[2] p) { [inner] p = Hidden(f) }, else_branch = e () => (float[2] x) {}>
    }""",
        w=normal(1),
    )
    proto.graph.initializer[0].data_type = 99
    proto.graph.input.append(helper.make_sparse_tensor_value_info("s", TensorProto.FLOAT, [2]))
    with pytest.raises(gg.Unsupported) as caught:
        gg.InferenceSession(proto, device="cpu")
    assert sorted(str(caught.value).splitlines()[1:]) == sorted(
        "  " + line
        for line in [
            "operator Nonesuch of opset 18: node 'first' (Nonesuch), node 'second' (Nonesuch)",
            "operator some.vendor.Relu of opset 1: node 'foreign' (Relu)",
            "attribute 'colour' of Relu: node 'adorned' (Relu)",
            "mode='mirror' in Pad: node 'moded' (Pad)",
            "operator Hidden of opset 18: node 'inner' (Hidden)",
            "element type 99 is not one of ONNX's: initializer 'w'",
            "a value of sparse_tensor_type: input 's'",
        ]
    )


def test_opsets():
    add, negate = (f"g (float x) => (float y) {{ y = {call} }}" for call in ("Add(x, x)", "Neg(x)"))
    assert run(model(negate, opset=6), x=1) == [-1]
    for opset in 6, 99:
        with pytest.raises(gg.Unsupported, match=f"opset {opset}"):
            run(model(add, opset=opset), x=1)
    old = model(add, opset=7)
    old.ir_version, old.opset_import[0].domain = 3, "ai.onnx"
    assert run(old, x=1) == [2]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[n] y = Neg(z)", "node 'n' .* reads 'z', which nothing defines"),
        ("z = Neg(x)", "output .* reads 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("x = Neg(y) y = Abs(x)", "'x' is defined twice"),
        ("y = Add(x, z) z = Neg(y)", "cycle"),
        ("y = Neg(y)", "cycle"),
        ("y = If(x) <then_branch = t () => (float y) {}, else_branch = e () => (float x) {}>", "cycle"),
        ("[n] y = Neg(x, x)", "'n' .* has 2 inputs, and Neg takes at most 1"),
        ("[n] y = Add(x)", "'n' .* lacks input 1"),
        ("[n] y = Add(, x)", "'n' .* lacks input 0"),
        ("[n] y = Concat(x, x)", "'n' .* lacks the attribute 'axis'"),
        ("[n] y = Concat<axis = 0.0>(x)", "'n' .* attribute 'axis' must be int, not float"),
        ("[n] y = Transpose<perm = [0.0]>(x)", "'n' .* attribute 'perm' must be int, not float"),
        ('[n] y = Transpose<perm = "0">(x)', "'n' .* attribute 'perm' must be .*, not str"),
        ("[n] y = Constant()", "'n' .* one attribute"),
        ("[n] y = Constant<value = 1>()", "'n' .* must be tensor"),
    ],
)
def test_malformed_graphs(nodes, message):
    with pytest.raises(gg.InvalidModel, match=message):
        gg.InferenceSession(model(f"g (float x) => (float y) {{ {nodes} }}"), device="cpu")


def test_names_cannot_steer_a_terminal():
    proto = model("g (float x) => (float y) { y = Neg(x) }")
    proto.graph.node[0].name = proto.graph.node[0].op_type = proto.graph.node[0].domain = "\x1b[2J"
    with pytest.raises(gg.Unsupported) as caught:
        run(proto)
    assert "\x1b" not in str(caught.value)


def test_names_stay_text_in_a_run(device, tmp_path, caplog):
    name = '\x1b[2J\n"); import os #{0}%s/../模型'
    nodes = [
        helper.make_node("MatMul", [name, name + "w"], [name + "h"], name),
        helper.make_node("Gather", [name + "h", "at"], [name + "y"], name),
    ]
    ports = [onnx.ValueInfoProto(name=each) for each in (name, "at", name + "y")]
    weight = numpy_helper.from_array(W, name + "w")
    gg.convert(helper.make_model(helper.make_graph(nodes, name, ports[:2], ports[2:], [weight])), tmp_path / "m.gguf")
    session = gg.InferenceSession(tmp_path / "m.gguf", device=device)
    assert_same(session.run([name + "y"], {name: X, "at": 1}), [X[1] @ W])
    shown = [session.explain({name: X, "at": 1}), session.get_inputs(), list(gg.GGUF(tmp_path / "m.gguf").tensors)]
    for feeds in {name: X, "at": 2}, {"at": 1}, {name: X.T, "at": 1}:
        with pytest.raises(gg.Error) as caught:
            session.run(None, feeds)
        shown.append(caught.value)
    gg.write_gguf(twice := tmp_path / "twice.gguf", {name + "a": X, name + "b": X})
    twice.write_bytes(twice.read_bytes().replace(f"{name}a".encode(), f"{name}b".encode()))
    with pytest.raises(gg.InvalidModel, match="duplicate") as caught:
        gg.GGUF(twice)
    assert not any("\x1b" in str(each) for each in (*shown, caught.value, caplog.messages))
    assert sorted(os.listdir(tmp_path)) == ["m.gguf", "twice.gguf"]


def test_declared_shapes_that_are_stale_or_negative(device):
    proto = model("g (float[2,40] x) => (int64[7] y) <bool[1,2,3] h> { h = MatMul(x, w) y = Relu(h) }", w=W)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    session = gg.InferenceSession(proto, device=device)
    for x in X, normal(5, 40):
        assert_same(session.run(None, {"x": x}), [np.maximum(x @ W, 0)])


@given(
    st.permutations(
        [
            "a = Neg(x)",
            "b = Mul(a, k)",
            "k = Constant<value_float = 3.0>()",
            "c = Less(b, x)",
            "y = Sub(d, a)",
            "d = If(c) <then_branch = t () => (float q) { q = Add(p, e) p = Abs(b) }, "
            "else_branch = e () => (float x) {}>",
            "e = Add(k, k)",
        ]
    )
)
def test_nodes_may_come_in_any_order(nodes):
    assert run(model(f"g (float x) => (float y) {{ {' '.join(nodes)} }}"), x=2) == [14]


def test_a_long_chain_in_reverse_order():
    proto = model("g (float[2] v0) => (float[2] v5001) {}")
    proto.graph.node.extend(helper.make_node("Identity", [f"v{n}"], [f"v{n + 1}"]) for n in range(5000, -1, -1))
    assert_same(run(proto, v0=[1, 2]), [np.float32([1, 2])])


def external(folder, location, offset=0, weight=W):
    """Saves a model whose weight is said to lie at `location`."""
    proto = model(PRODUCT)
    tensor = proto.graph.initializer.add(
        name="w",
        dims=weight.shape,
        data_location=TensorProto.EXTERNAL,
        data_type=helper.np_dtype_to_tensor_dtype(weight.dtype),
    )
    tensor.external_data.add(key="location", value=str(location))
    tensor.external_data.add(key="offset", value=str(offset))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("offset", [0, 1, 4, (1 << 32) + 64])
def test_external_data_at_any_offset(tmp_path, device, offset):
    (tmp_path / "data").mkdir()
    with (tmp_path / "data/weights").open("wb") as file:
        file.seek(offset)
        file.write(W.tobytes())
    session = gg.InferenceSession(external(tmp_path, "data/weights", offset), device=device)
    assert_same(session.run(None, {"x": X}), [X @ W])


def test_external_data_over_2_gb_is_mapped_and_not_read(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(3 << 30)
    tracemalloc.start()
    loaded = load(external(tmp_path, "weights", weight=np.broadcast_to(ml_dtypes.bfloat16(0), (3, 1 << 29))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert [array.shape for array in loaded.body().constants.values()] == [(3, 1 << 29)]


def test_a_file_for_each_tensor_does_not_use_up_the_descriptors(tmp_path):
    weights = {f"w{n}": normal(1024, seed=n) for n in range(2 * tensors.MAX_MAPPED_FILES)}
    proto = model(f"g () => (float[1024] y) {{ y = Sum({', '.join(weights)}) }}", **weights)
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before, each = open_handles(), 3 if WINDOWS else 2  # to map and to watch; on Windows the map has its own
    loaded = load(tmp_path / "model.onnx")
    assert open_handles() <= before + each * tensors.MAX_MAPPED_FILES
    assert_same([array.node.value for array in loaded.body().constants.values()], list(weights.values()))


@needs_links
def test_external_data_in_a_hub_cache(tmp_path):
    entry = tmp_path / "models--maker--name"
    external(entry / "blobs", "model.onnx_data").rename(entry / "blobs/1234")
    W.tofile(entry / "blobs/5678")
    (folder := entry / "snapshots/main/onnx").mkdir(parents=True)
    (folder / "model.onnx").symlink_to("../../../blobs/1234")
    (folder / "model.onnx_data").symlink_to("../../../blobs/5678")
    assert_same(run(folder / "model.onnx", x=X), [X @ W])


def test_external_data_stays_within_the_models_folder(tmp_path):
    W.tofile(secret := tmp_path / "secret")
    for location in secret, "../secret", "data/../../secret", "":
        with pytest.raises(gg.InvalidModel, match=r"initializer 'w'.* the model's folder"):
            run(external(tmp_path / "model", location), x=X)


@only_windows
@pytest.mark.parametrize(
    "location",
    [r"..\w", r"\w", "/w", "C:w", r"C:\w", r"\\?\C:\w", "//?/C:/w", "weights:stream", "NUL", r"data\nul", "CON"],
)
def test_external_data_names_no_drive_stream_or_device(tmp_path, location):
    with pytest.raises(gg.InvalidModel, match="must be a relative path inside the model's folder"):
        run(external(tmp_path, location), x=X)


@only_windows
def test_external_data_behind_either_slash_and_in_either_case(tmp_path):
    (tmp_path / "模型").mkdir()
    W.tofile(tmp_path / "模型/weights")
    for location in "模型/weights", r"模型\WEIGHTS":
        assert_same(run(external(tmp_path, location), x=X), [X @ W])


@needs_links
def test_external_data_is_not_followed_out_of_the_models_folder(tmp_path):
    W.tofile(secret := tmp_path / "secret")
    (tmp_path / "blobs").mkdir()
    W.tofile(tmp_path / "blobs/1234")
    (folder := tmp_path / "snapshots/model").mkdir(parents=True)
    (folder / "link").symlink_to(secret)
    (folder / "door").symlink_to(tmp_path)
    (folder / "blob").symlink_to("../../blobs/1234")  # as in a hub cache, which this is not
    for location in "door/../secret", "link", "door/secret", "blob":
        with pytest.raises(gg.InvalidModel, match=r"initializer 'w'.* the model's folder"):
            run(external(folder, location), x=X)


def test_external_data_that_was_never_fetched(tmp_path):
    (tmp_path / "weights").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 6400\n")
    with pytest.raises(gg.InvalidModel, match="weights' is a Git LFS pointer"):
        run(external(tmp_path, "weights", weight=W[0, :2]))


def test_external_data_that_is_not_there(tmp_path):
    with pytest.raises(gg.FileNotFound, match=r"initializer 'w': its external data .*weights' does not exist"):
        run(external(tmp_path, "weights"))
    W.tofile(tmp_path / "weights")
    for offset in 4, -4, "four":
        with pytest.raises(gg.InvalidModel, match="initializer 'w'"):
            run(external(tmp_path, "weights", offset))
    with pytest.raises(gg.InvalidModel, match="by its path"):
        run(external(tmp_path, "weights").read_bytes())


def with_mapped_weights(tmp_path, converted):
    """A model's path, and that of the file that holds its weights."""
    W.tofile(mapped := tmp_path / "weights")
    path = external(tmp_path, "weights")
    if converted:
        gg.convert(path, path := (mapped := tmp_path / "model.gguf"))
    return path, mapped


@pytest.mark.parametrize("converted", [False, True])
@windows_lacks("way to replace or shorten a mapped file")
def test_a_mapped_file_may_be_replaced_and_not_written_to(tmp_path, device, converted):
    path, mapped = with_mapped_weights(tmp_path, converted)
    first = gg.InferenceSession(path, device=device)
    shutil.copy(mapped, tmp_path / "copy").replace(mapped)
    second = gg.InferenceSession(path, device=device)
    mapped.write_bytes(b"")
    assert_same(first.run(None, {"x": X}), [X @ W])
    with pytest.raises(gg.InvalidState, match="was written to"):
        second.run(None, {"x": X})


@only_windows
@pytest.mark.parametrize("converted", [False, True])
def test_a_mapped_file_is_held_until_its_session_is_closed(tmp_path, device, converted):
    path, mapped = with_mapped_weights(tmp_path, converted)
    with gg.InferenceSession(path, device=device) as session:
        with pytest.raises(gg.WriteError, match="a program has it open"):
            gg.write_gguf(mapped, {})
        assert_same(session.run(None, {"x": X}), [X @ W])
    gg.write_gguf(mapped, {})
    assert not gg.GGUF(mapped).tensors and not list(tmp_path.glob(".*"))


def test_a_file_that_is_not_mapped_may_be_deleted(tmp_path, device):
    onnx.save(model(PRODUCT, w=W), path := tmp_path / "model.onnx")
    session = gg.InferenceSession(path, device=device)
    path.unlink()
    assert_same(session.run(None, {"x": X}), [X @ W])


@pytest.mark.parametrize("converted", [False, True])
def test_a_write_to_a_mapped_file_during_a_run_is_noticed(tmp_path, device, converted):
    path, mapped = with_mapped_weights(tmp_path, converted)
    os.utime(mapped, (0, 0))  # the clock may not tick before the write

    class Overwriting:
        def __array__(self, *_, **__):
            with mapped.open("r+b") as file:
                file.seek(-4096, os.SEEK_END)
                file.write(bytes(4096))
            return X

    with pytest.raises(gg.InvalidState, match="was written to"):
        gg.InferenceSession(path, device=device).run(None, {"x": Overwriting()})


def test_external_data_in_another_folder(tmp_path):
    path = external(tmp_path / "graph", "weights")
    W.tofile(tmp_path / "weights")
    for source in path, path.read_bytes():
        session = gg.InferenceSession(source, device="cpu", external_data=tmp_path)
        assert_same(pickle.loads(pickle.dumps(session)).run(None, {"x": X}), [X @ W])
    with pytest.raises(gg.InvalidModel, match="inside the model's folder"):
        gg.InferenceSession(external(tmp_path, "../weights"), external_data=tmp_path / "graph")


def test_a_write_to_a_mapped_file_during_a_conversion_is_noticed(tmp_path):
    normal(64, 64).tofile(mapped := tmp_path / "weights")
    os.utime(mapped, (0, 0))

    def overwriting(matrices):
        yield from matrices
        with mapped.open("r+b") as file:
            file.write(bytes(4))

    with pytest.raises(gg.InvalidState, match="was written to"):
        gg.convert(external(tmp_path, "weights", weight=normal(64, 64)), tmp_path / "out", "f16", progress=overwriting)
    assert not (tmp_path / "out").exists()


def test_an_offset_that_is_no_number(tmp_path):
    with pytest.raises(gg.InvalidModel, match="offset of its external data is 'far'"):
        run(external(tmp_path, "weights", offset="far"))
