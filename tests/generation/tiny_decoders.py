"""Tiny language models in each of the forms that exporters write, and folders around them."""

import json

import numpy as np
import onnx
import tokenizers

VOCABULARY, CONTEXT = 300, 600
BEGIN, END, USER = 256, 257, 258
SPECIAL = ["<s>", "<|end|>", "<|user|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>\n'
_TOKENS, _MASK = "int64[batch, steps] input_ids", "int64[batch, total] attention_mask"
_LOGITS = f"float[batch, steps, {VOCABULARY}] logits"
_CONSTANTS = "<int64[1] one = {1}, int64[1] two = {2}, int64[1] far = {9999}, int64 second = {1}, int64 first = {0}>"
_PROJECTIONS = "q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)"
_HEAD = "mixed = MatMul(attended, wo)  hidden = Add(x, mixed)  logits = MatMul(hidden, head)"
_LENGTHS = """
    counts = ReduceSum<keepdims=0>(attention_mask, one)  last64 = Sub(counts, one)  last = Cast<to=6>(last64)
    sizes = Shape(attention_mask)  total64 = Gather(sizes, second)  total = Cast<to=6>(total64)"""
_CHOSEN_TABLES = """nine = Constant<value_int=9>()  is_long = Greater(total64, nine)  turned = Neg(sin)  same = Abs(cos)
    cosines, sines = If(is_long) <then_branch = long () => (c1, s1) { c1 = Identity(cos)  s1 = Identity(turned) },
                                  else_branch = short () => (c2, s2) { c2 = Identity(same)  s2 = Identity(sin) }>"""


def _caches(prefix, shape):
    return ", ".join(f'float[{shape}] "{prefix}.0.{each}"' for each in ("key", "value"))


def _grouped_attention(attributes="", tables=""):
    return f"""{_LENGTHS}  {_PROJECTIONS}  {tables}
    attended, "present.0.key", "present.0.value" =
        com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1 {attributes}>(
            q, k, v, "past_key_values.0.key", "past_key_values.0.value", last, total,
            {"cosines, sines" if tables else "cos, sin"})  {_HEAD}"""


def _masked_attention(pasts, outputs):
    keys, values, attended = outputs
    return f"""{attended}, {keys}, {values} = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(
        q, wide_k, wide_v, , mask{pasts})"""


_PASTS = ', , "past_key_values.0.key", "past_key_values.0.value"'
_PRESENTS = '"present.0.key"', '"present.0.value"', "attended"
_PLACED = """embedded = Gather(table, input_ids)  placed = Gather(places, position_ids)  x = Add(embedded, placed)
    mask = Cast<to=6>(attention_mask)  q = MatMul(x, wq)  wide_k = MatMul(x, wo)  wide_v = MatMul(x, wv2)"""
_MASKED_PORTS = (
    f"{_TOKENS}, {_MASK}, int64[batch, steps] position_ids, {_caches('past_key_values', 'batch, 2, past, 16')}"
)
_MASKED_OUTPUTS = f"{_LOGITS}, {_caches('present', 'batch, 2, total, 16')}"
_GROUPED_PASTS = _caches("past_key_values", "batch, 1, past, kv_cache_dim")
_GROUPED_OUTPUTS = f"float[batch, steps, vocabulary] logits, {_caches('present', 'batch, 1, total, kv_cache_dim')}"
FORMS = {
    # onnxruntime-genai's: it leaves the size of a head open.
    "grouped": f"""g ({_TOKENS}, {_MASK}, {_GROUPED_PASTS}) => ({_GROUPED_OUTPUTS}) {_CONSTANTS} {{
        x = Gather(table, input_ids)  {_grouped_attention()} }}""",
    # LongRoPE: beyond 9 positions, all take other tables.
    "long": f"""g ({_TOKENS}, {_MASK}, {_GROUPED_PASTS}) => ({_GROUPED_OUTPUTS}) {_CONSTANTS} {{
        x = Gather(table, input_ids)  {_grouped_attention(tables=_CHOSEN_TABLES)} }}""",
    # optimum's: the cache grows, and padding is masked.
    "masked": f"""g ({_MASKED_PORTS}) => ({_MASKED_OUTPUTS}) {{
        {_PLACED}  {_masked_attention(_PASTS, _PRESENTS)}  {_HEAD} }}""",
    "merged": f"""g ({_MASKED_PORTS}, bool[1] use_cache_branch) => ({_MASKED_OUTPUTS}) {{
        {_PLACED}
        {", ".join(_PRESENTS)} = If(use_cache_branch) <
            then_branch = later () => (k1, v1, y1) {{ {_masked_attention(_PASTS, ("k1", "v1", "y1"))} }},
            else_branch = start () => (k2, v2, y2) {{ {_masked_attention("", ("k2", "v2", "y2"))} }}>
        {_HEAD} }}""",
    "uncached": f"""g ({_TOKENS}, {_MASK}, int64[batch, steps] position_ids) => ({_LOGITS}) {{
        {_PLACED}  {_masked_attention("", ("keys", "values", "attended"))}  {_HEAD} }}""",
    # A state of fixed size and a windowed cache, after embeddings that come from outside, with three kinds of position.
    "hybrid": f"""g (float[batch, steps, 32] inputs_embeds, {_MASK}, int64[3, batch, steps] position_ids,
                     {_GROUPED_PASTS}, float[batch, 32, 2] "past_conv.1")
        => ({_GROUPED_OUTPUTS}, float[batch, 32, 2] "present_conv.1") {_CONSTANTS} {{
        widths = Gather(position_ids, second)  placed = Gather(places, widths)  embedded = Add(inputs_embeds, placed)
        across = Transpose<perm=[0, 2, 1]>(embedded)  joined = Concat<axis=2>("past_conv.1", across)
        back = Neg(two)  "present_conv.1" = Slice(joined, back, far, two)
        convolved = Conv<group=32>(joined, taps)  x = Transpose<perm=[0, 2, 1]>(convolved)
        {_grouped_attention(", local_window_size=6, sliding_window_cache=1")} }}""",
}
_BRANCH = """{0} () => ({0}_k, {0}_v, {0}_y) {{ {0}_y, {0}_k, {0}_v =
    com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
        q, k, v, "past_key_values.0.key", "past_key_values.0.value", last, total) }}"""
GROUPED_IN_BRANCHES = f"""g ({_MASKED_PORTS.replace("2, past", "1, past")}, bool[1] use_cache_branch)
    => ({_GROUPED_OUTPUTS}) {_CONSTANTS} {{
    embedded = Gather(table, input_ids)  placed = Gather(places, position_ids)  x = Add(embedded, placed)
    {_LENGTHS}  {_PROJECTIONS}  {", ".join(_PRESENTS)} = If(use_cache_branch) <
        then_branch = {_BRANCH.format("later")}, else_branch = {_BRANCH.format("start")}>  {_HEAD} }}"""
_EMBEDDER = f"g ({_TOKENS}, float[n, 32] image_features) => (float[batch, steps, 32] inputs_embeds) "
_SHAPES = {"table": (VOCABULARY, 32), "places": (CONTEXT, 32), "head": (32, VOCABULARY), "taps": (32, 1, 3)}
_SHAPES |= {"wq": (32, 32), "wk": (32, 16), "wv": (32, 16), "wv2": (32, 32), "wo": (32, 32)}
WEIGHTS = {name: np.random.default_rng(at).normal(0, 0.4, shape) for at, (name, shape) in enumerate(_SHAPES.items())}
_ANGLES = np.arange(CONTEXT)[:, None] / 3.0 ** np.arange(8)
WEIGHTS |= {"cos": np.cos(_ANGLES), "sin": np.sin(_ANGLES)}


def parsed(text, weights):
    model = onnx.parser.parse_model(_HEADER + text)
    read = {name for node in model.graph.node for name in node.input}
    for name in sorted(read & weights.keys()):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weights[name]), name))
    return model


def save(form, folder):
    """The decoder's path."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(parsed(FORMS[form], WEIGHTS), folder / "model.onnx")
    if form == "hybrid":
        onnx.save(
            parsed(_EMBEDDER + "{ inputs_embeds = Gather(table, input_ids) }", WEIGHTS), folder / "embed_tokens.onnx"
        )
    return folder / "model.onnx"


def save_bigram(table, path):
    """Its logits are the row of the table for the last token, or the table's only row."""
    row = "Identity(input_ids)" if len(table) > 1 else "Sub(input_ids, input_ids)"
    text = f"""g ({_TOKENS}, float[batch, 1] past)
        => (float[batch, steps, {table.shape[1]}] logits, float[batch, 1] present)
        {{ row = {row}  logits = Gather(table, row)  present = Neg(past) }}"""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(parsed(text, {"table": table}), path)
    return path


def save_reciter(tokens, path):
    """After any other token it gives these, which must all differ, and then the end."""
    table = np.zeros((VOCABULARY, VOCABULARY))
    table[:, tokens[0]] = 1
    table[tokens, [*tokens[1:], END]] = 2
    return save_bigram(table, path)


def save_settings(folder, **files):
    """A tokenizer whose tokens are bytes, a template and a config. `files` add others, or replace these."""
    characters = [chr(each) for each in (*range(33, 127), *range(161, 173), *range(174, 256))]
    others = iter(map(chr, range(256, 512)))
    vocabulary = {chr(byte) if chr(byte) in characters else next(others): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, "<|assistant|>", "<|system|>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BEGIN)])
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {
        "config": {"eos_token_id": END, "max_position_embeddings": CONTEXT},
        "tokenizer_config": {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": {"content": "<|end|>"}},
    }
    for name, content in (usual | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def user(text):
    return [{"role": "user", "content": text}]
