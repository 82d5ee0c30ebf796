"""Conversion of a RoBERTa classifier's safetensors weights to an int8 ONNX model, without a PyTorch dependency."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray
from onnx.numpy_helper import from_array
from safetensors import safe_open

# The model takes one unpadded text at a time, so it needs no batching and no attention mask.
_HEADER = """
<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
classifier (int64[1, length] input_ids, int64[1, length] position_ids) => (float[1, labels] logits)
"""


class _Graph:
    """An ONNX graph builder. Each `add_` method returns the name of its output value."""

    def __init__(self, weights_file: Path, head_count: int, epsilon: float) -> None:
        self._weights: Any = safe_open(weights_file, "numpy")
        self._heads, self._epsilon = head_count, epsilon
        self.nodes: list[str] = []
        self.constants: list[onnx.TensorProto] = []

    def add_node(self, operation: str, *inputs: str | NDArray[np.generic]) -> str:
        """Append an `operation` node. Each of `inputs` is a value name or a constant array."""
        names = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in inputs]
        self.nodes.append(f"value{len(self.nodes)} = {operation}({', '.join(names)})")
        return f"value{len(self.nodes) - 1}"

    def add_embeddings(self, name: str) -> str:
        word_table, position_table, token_type_table = (
            self._load_weight(f"{name}.{kind}_embeddings") for kind in ("word", "position", "token_type")
        )
        word_embedding = self.add_node(
            "Cast<to=1>", self.add_node("Gather", word_table.astype(np.float16), "input_ids")
        )
        return self._add_layer_norm(
            name, word_embedding, self.add_node("Gather", position_table + token_type_table[0], "position_ids")
        )

    def add_encoder_layer(self, name: str, hidden: str) -> str:
        projections = [
            self.add_dense_layer(f"{name}.attention.self.{projection}", hidden)
            for projection in ("query", "key", "value")
        ]
        attention = self.add_node(f"com.microsoft.MultiHeadAttention<num_heads={self._heads}>", *projections)
        attention = self.add_dense_layer(f"{name}.attention.output.dense", attention)
        hidden = self._add_layer_norm(f"{name}.attention.output", hidden, attention)
        intermediate = self.add_node("com.microsoft.Gelu", self.add_dense_layer(f"{name}.intermediate.dense", hidden))
        return self._add_layer_norm(
            f"{name}.output", hidden, self.add_dense_layer(f"{name}.output.dense", intermediate)
        )

    def add_dense_layer(self, name: str, hidden: str) -> str:
        weight = self._load_weight(name).T
        # Quantize to 7 bits: with 8, the accumulators overflow on x86 processors without VNNI.
        scale = np.abs(weight).max(axis=0) / 63
        quantized = np.rint(weight / scale).astype(np.int8)
        product = self.add_node("com.microsoft.DynamicQuantizeMatMul", hidden, quantized, scale)
        return self.add_node("Add", product, self._load_weight(name, "bias"))

    def _add_layer_norm(self, name: str, first: str, second: str) -> str:
        parameters = [self._load_weight(f"{name}.LayerNorm", parameter) for parameter in ("weight", "bias")]
        return self.add_node(
            f"LayerNormalization<epsilon={self._epsilon:.12f}>", self.add_node("Add", first, second), *parameters
        )

    def _load_weight(self, name: str, parameter: str = "weight") -> NDArray[np.float32]:
        return np.asarray(self._weights.get_tensor(f"{name}.{parameter}"), np.float32)

    def _add_constant(self, array: NDArray[np.generic]) -> str:
        self.constants.append(from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name


def convert_to_onnx(config_file: Path, weights_file: Path, target: Path) -> None:
    """Write the quantized model to `target`. Raise ValueError unless `config_file` describes RoBERTa with GELU."""
    config = json.loads(config_file.read_bytes())
    if (config.get("model_type"), config.get("hidden_act")) != ("roberta", "gelu"):
        raise ValueError("the model has no ONNX file, and only RoBERTa weights can be converted")
    graph = _Graph(weights_file, config["num_attention_heads"], config["layer_norm_eps"])
    hidden = graph.add_embeddings("roberta.embeddings")
    for layer_index in range(config["num_hidden_layers"]):
        hidden = graph.add_encoder_layer(f"roberta.encoder.layer.{layer_index}", hidden)
    first_token = graph.add_node("Gather<axis=1>", hidden, np.array(0))
    logits = graph.add_dense_layer(
        "classifier.out_proj", graph.add_node("Tanh", graph.add_dense_layer("classifier.dense", first_token))
    )
    model = onnx.parser.parse_model("\n".join([_HEADER, "{", *graph.nodes, f"logits = Identity({logits})", "}"]))
    model.graph.initializer.extend(graph.constants)
    target.write_bytes(model.SerializeToString())
