"""Loads an image classifier of transformers, strictly, and with none of its folder's code."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from robust_vit_jax.external.image_processor import measured
from robust_vit_jax.external.model import External
from robust_vit_jax.external.refusals import cannot_open, misfit, refusal
from robust_vit_jax.external.torch_module import described, for_attacks, stated_inputs
from robust_vit_jax.models.family import Pretrained
from robust_vit_jax.weights.inputs import Inputs
from robust_vit_jax.weights.read import Checkpoint


def open_transformers(checkpoint: Checkpoint) -> External:
    source, config = checkpoint.source, checkpoint.config
    with _quiet():
        module = _loaded(_model_class(source, config), checkpoint)
        facts = {key: config.get(key) for key in ("id2label", "image_size")}
        inputs, bgr = stated_inputs(Pretrained(source, {}, facts, {})), False
        vision = getattr(module.config, "vision_config", module.config)
        channels = getattr(vision, "num_channels", 3)
        if checkpoint.preprocessor:
            found, bgr = _processing(checkpoint, module.config, channels)
            inputs = dataclasses.replace(
                found,
                image_size=found.image_size or inputs.image_size,
                class_names=inputs.class_names,
                provenance=inputs.provenance,
            )
    name = f"{config['model_type']} (transformers)"
    return described(for_attacks(module), name, inputs, channels, bgr)


def _model_class(source: str, config: dict[str, Any]) -> Any:
    """Returns the class, of those that come with transformers, that the config describes."""
    if config.get("auto_map"):
        raise refusal(source, "it brings its own code, which is never run unless you name it")
    if config.get("quantization_config"):
        raise refusal(source, "it is quantised")
    if config.get("problem_type") == "regression":
        raise refusal(source, "it predicts numbers, and not classes")
    kind, kinds = str(config["model_type"]), transformers.CONFIG_MAPPING
    classifiers = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    # A wrapper, or a part of any type, could be a model of timm whose name points to the Hub.
    if (
        kind not in kinds
        or kinds[kind] not in classifiers
        or kind == "timm_wrapper"
        or transformers.AutoConfig in kinds[kind].sub_configs.values()
    ):
        cause = f"transformers {transformers.__version__} has no image classifier of type {kind}"
        raise refusal(source, cause, "Upgrade transformers")
    found = classifiers[kinds[kind]]
    choices = found if isinstance(found, tuple) else (found,)
    return next((c for c in choices if [c.__name__] == config.get("architectures")), choices[0])


def _loaded(model_class: Any, checkpoint: Checkpoint) -> Any:
    """Returns the module. transformers gets no path, so it follows nothing to another file."""
    tensors = checkpoint.entries.get("", {})
    try:
        module, found = model_class.from_pretrained(
            None,
            config=model_class.config_class.from_dict(dict(checkpoint.config)),
            state_dict={name: torch.tensor(tensor) for name, tensor in tensors.items()},
            dtype=torch.float32,
            attn_implementation="eager",  # A config may name a kernel on the Hub.
            use_kernels=False,
            ignore_mismatched_sizes=True,  # They are then listed, and refused below.
            output_loading_info=True,
        )
    except Exception as error:  # A library may raise anything on a file's settings.
        raise cannot_open(checkpoint.source, "its config.json and weights", error) from error
    misshapen = [name for name, *_ in found["mismatched_keys"]]
    if differences := misfit(found["missing_keys"], misshapen, found["unexpected_keys"]):
        cause = f"as a {model_class.__name__}, {differences}"
        raise refusal(checkpoint.source, cause, "Choose weights with a trained head")
    return module


def _processing(checkpoint: Checkpoint, config: Any, channels: int) -> tuple[Inputs, bool]:
    """Measures the image processor that works with Pillow, as our own preprocessing does."""
    if checkpoint.preprocessor.get("auto_map"):
        raise refusal(checkpoint.source, "its image processor brings its own code")
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            checkpoint.file.parent, config=config, backend="pil", trust_remote_code=False
        )
        return measured(processor, channels)
    except Exception as error:  # A library may raise anything on a file's settings.
        raise cannot_open(checkpoint.source, "its image processor", error) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides the progress bar of transformers, and its table of what our messages say."""
    logging = transformers.logging
    with contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        stack.callback(logging.set_tqdm_hook, logging.set_tqdm_hook(_without_bar))
        yield


def _without_bar(make: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    return make(*arguments, **keywords | {"disable": True})
