"""The semantic tier's two models, run by ONNX Runtime on one thread. Importing this requires the `semantic` extra."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

# ONNX Runtime and huggingface_hub send telemetry unless it is disabled before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from acsd.replies.keys import hash_parts

ONNX_FILES = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
WEIGHTS_FILE = "model.safetensors"
# Longer texts are rejected, because truncation would make texts that differ only at the end identical.
MAX_TOKENS = 128
VECTOR_TYPE = np.dtype("<f2")


class Embedder:
    """A sentence embedding model."""

    def __init__(self, source: str | Path) -> None:
        """Load the model from `source`, a Hugging Face Hub repository name or a directory."""
        file = _locate_model_file(source, ONNX_FILES)
        self._model, self.fingerprint = _Model(source, file), _compute_fingerprint(file)

    def embed_text(self, text: str) -> bytes | None:
        """Return the unit-length embedding of `text`, or None if it exceeds MAX_TOKENS or has unknown tokens."""
        encoding = self._model.tokenizer.encode(text)
        if len(encoding.ids) > MAX_TOKENS or {"[UNK]", "<unk>"} & set(encoding.tokens):
            return None
        mean = self._model.run_inference(encoding).mean(axis=0)
        return bytes((mean / np.linalg.norm(mean)).astype(VECTOR_TYPE).tobytes())


class Verifier:
    """A natural language inference model. Safetensors weights are converted to ONNX in `converted_directory`."""

    def __init__(self, source: str | Path, converted_directory: Path) -> None:
        config_file = _locate_model_file(source, ["config.json"])
        config = json.loads(config_file.read_bytes())
        labels = {label.lower(): int(label_index) for label_index, label in config.get("id2label", {}).items()}
        if "entailment" not in labels:
            raise ValueError("not a natural language inference model: config.json has no label `entailment`")
        is_roberta = config.get("model_type") == "roberta"
        file = _locate_model_file(source, [WEIGHTS_FILE, *ONNX_FILES] if is_roberta else ONNX_FILES)
        if file.name == WEIGHTS_FILE:
            file = _ensure_onnx_model(config_file, file, converted_directory)
        self._entailment_index = labels["entailment"]
        self._model = _Model(source, file, first_position=config["pad_token_id"] + 1 if is_roberta else 0)

    def score_entailment(self, premise: str, hypothesis: str) -> float:
        """Return the probability that `premise` entails `hypothesis`, or 0 if the pair exceeds 2 * MAX_TOKENS."""
        encoding = self._model.tokenizer.encode(premise, hypothesis)
        if len(encoding.ids) > 2 * MAX_TOKENS:
            return 0.0
        odds = np.exp(self._model.run_inference(encoding))
        return float(odds[self._entailment_index] / odds.sum())


def find_nearest(vector: bytes, candidates: Sequence[bytes], threshold: float) -> list[int]:
    """Return the indexes of `candidates` whose cosine similarity to `vector` is at least `threshold`, highest first."""
    rows = (
        np.frombuffer(b"".join([vector, *candidates]), VECTOR_TYPE).reshape(1 + len(candidates), -1).astype(np.float32)
    )
    # Without `optimize`, einsum uses no BLAS threads. Half precision is accurate to three decimal places.
    cosines = np.einsum("ij,j->i", rows[1:], rows[0]).round(3)
    return sorted(np.flatnonzero(cosines >= threshold).tolist(), key=lambda index: -cosines[index])


class _Model:
    def __init__(self, source: str | Path, file: Path, first_position: int = 0) -> None:
        self.tokenizer = Tokenizer.from_file(str(_locate_model_file(source, ["tokenizer.json"])))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        self._input_names = [model_input.name for model_input in self._session.get_inputs()]
        self._first_position = first_position

    def run_inference(self, encoding: Encoding) -> NDArray[np.float32]:
        inputs = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
            "position_ids": range(self._first_position, self._first_position + len(encoding.ids)),
        }
        outputs = self._session.run(None, {name: np.array([inputs[name]], np.int64) for name in self._input_names})
        return np.asarray(outputs[0][0])


def _locate_model_file(source: str | Path, names: Sequence[str]) -> Path:
    """Return the path of the first of `names` that `source` has, downloading only if none is cached.

    Raise FileNotFoundError if none is available.
    """
    for name in names:
        local_path = source / name if isinstance(source, Path) else try_to_load_from_cache(source, name)
        if isinstance(local_path, str | Path) and Path(local_path).is_file():
            return Path(local_path)
    if isinstance(source, Path):
        raise FileNotFoundError(f"the directory has no {' or '.join(names)}")
    for name in names:
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(source, name))
    raise FileNotFoundError(f"the Hugging Face Hub is unreachable, or the model has no {' or '.join(names)}")


def _compute_fingerprint(file: Path) -> str:
    return hash_parts([f"{file.resolve()} {file.stat().st_mtime_ns}"]).hex()[:16]


def _ensure_onnx_model(config_file: Path, weights_file: Path, directory: Path) -> Path:
    """Return the path of the ONNX conversion of `weights_file` in `directory`, creating it if needed."""
    target = directory / f"verifier-{_compute_fingerprint(weights_file)}.onnx"
    if not target.exists():
        from acsd.replies.conversion import convert_to_onnx

        directory.mkdir(parents=True, exist_ok=True)
        convert_to_onnx(config_file, weights_file, target.with_suffix(".new"))
        target.with_suffix(".new").replace(target)
    return target
