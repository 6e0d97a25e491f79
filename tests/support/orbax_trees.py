"""openpi's JAX parameter tree for π0.5, spelled out without the code under test."""

from typing import NamedTuple

import numpy as np

IMG, LLM = "PaliGemma/img", "PaliGemma/llm"
BLOCK = f"{IMG}/Transformer/encoderblock"
ATTENTION = f"{BLOCK}/MultiHeadDotProductAttention_0"


class Sizes(NamedTuple):
    siglip: tuple = (2, 12, 3, 20)  # Depth, width, heads, MLP.
    patch: int = 2
    patches: int = 9
    tokens: int = 30
    depth: int = 3
    heads: tuple = (4, 2, 6)  # Query heads, key-value heads, head size.
    streams: tuple = ((24, 40, 16), (8, 14, 32))  # Width, MLP, LoRA rank (0 for none).
    actions: int = 5


TINY = Sizes()
PLAIN = Sizes(streams=((24, 40, 0), (8, 14, 0)))
FULL = Sizes(
    (27, 1152, 16, 4304),
    14,
    256,
    257152,
    18,
    (8, 1, 256),
    ((2048, 16384, 16), (1024, 4096, 32)),
    32,
)


def tree_shapes(sizes):
    shapes = {}

    def dense(path, inputs, outputs, stack=()):
        shapes[f"{path}/kernel"] = (*stack, *inputs, *outputs)
        shapes[f"{path}/bias"] = (*stack, *outputs)

    blocks, width, heads, mlp = sizes.siglip
    dense(f"{IMG}/embedding", [sizes.patch, sizes.patch, 3], [width])
    shapes[f"{IMG}/pos_embedding"] = (1, sizes.patches, width)
    for part in ("query", "key", "value"):
        dense(f"{ATTENTION}/{part}", [width], [heads, width // heads], [blocks])
    dense(f"{ATTENTION}/out", [heads, width // heads], [width], [blocks])
    dense(f"{BLOCK}/MlpBlock_0/Dense_0", [width], [mlp], [blocks])
    dense(f"{BLOCK}/MlpBlock_0/Dense_1", [mlp], [width], [blocks])
    for leaf in ("scale", "bias"):
        shapes[f"{IMG}/Transformer/encoder_norm/{leaf}"] = (width,)
        shapes |= {f"{BLOCK}/LayerNorm_{n}/{leaf}": (blocks, width) for n in (0, 1)}
    (gemma, _, _), (expert, _, _) = sizes.streams
    dense(f"{IMG}/head", [width], [gemma])
    shapes[f"{LLM}/embedder/input_embedding"] = (sizes.tokens, gemma)

    heads, kv_heads, head = sizes.heads
    for end, (width, mlp, rank) in zip(("", "_1"), sizes.streams, strict=True):
        stacks = {"qkv": (3, heads)} if heads == kv_heads else {"q": (heads,), "kv": (2, kv_heads)}
        weights = {f"attn/{n}_einsum{end}/w": (*stack, width, head) for n, stack in stacks.items()}
        weights[f"attn/attn_vec_einsum{end}/w"] = (heads, head, width)
        weights[f"mlp{end}/gating_einsum"] = (2, width, mlp)
        weights[f"mlp{end}/linear"] = (mlp, width)
        for leaf, (*stack, inputs, outputs) in weights.items():
            path = f"{LLM}/layers/{leaf}"
            shapes[path] = (sizes.depth, *stack, inputs, outputs)
            if rank:
                a, b = lora_pair(path)
                shapes[a] = (sizes.depth, *stack, inputs, rank)
                shapes[b] = (sizes.depth, *stack, rank, outputs)
    for norm in ("layers/pre_attention_norm", "layers/pre_ffw_norm", "final_norm"):
        stack = [sizes.depth] if "/" in norm else []
        shapes[f"{LLM}/{norm}/scale"] = (*stack, gemma)
        dense(f"{LLM}/{norm}_1/Dense_0", [expert], [3 * expert], stack)
    dense("action_in_proj", [sizes.actions], [expert])
    dense("action_out_proj", [expert], [sizes.actions])
    dense("time_mlp_in", [expert], [expert])
    dense("time_mlp_out", [expert], [expert])
    return shapes


def lora_pair(path):
    stem = path[:-1] if path.endswith("/w") else f"{path}_"
    return f"{stem}lora_a", f"{stem}lora_b"


def random_tree(sizes):
    """As LoRA training leaves it: the frozen language weights are in bf16."""
    from ml_dtypes import bfloat16

    rng = np.random.default_rng(0)
    return {
        path: rng.normal(0, 0.3, shape).astype(
            bfloat16 if path.startswith(LLM) and "lora" not in path else np.float32
        )
        for path, shape in tree_shapes(sizes).items()
    }


def save_tree(arrays, folder, suffix="/value", **storage):
    import orbax.checkpoint as ocp

    tree = {}
    for path, array in arrays.items():
        *branches, leaf = f"params/{path}{suffix}".split("/")
        node = tree
        for branch in branches:
            node = node.setdefault(branch, {})
        node[leaf] = array
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**storage)) as checkpointer:
        checkpointer.save(folder, tree)
    return folder


def restore_tree(folder):
    """Orbax's own reading, by whole key path."""
    import jax
    import orbax.checkpoint as ocp

    with ocp.PyTreeCheckpointer() as checkpointer:
        item = checkpointer.metadata(folder).item_metadata.tree
        how = jax.tree.map(lambda _: ocp.ArrayRestoreArgs(restore_type=np.ndarray), item)
        tree = checkpointer.restore(folder, ocp.args.PyTreeRestore(item, restore_args=how))
    leaves = jax.tree.leaves_with_path(tree)
    return {"/".join(step.key for step in path): array for path, array in leaves}
