"""`--mode=eval`, which also ends every training run: evaluates a work directory's model."""

import dataclasses
import os

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.attacks.callbacks import module_errors
from robust_vit_jax.attacks.capacity import mesh_for
from robust_vit_jax.attacks.inputs import Model, examined
from robust_vit_jax.attacks.precision import chosen_precision
from robust_vit_jax.attacks.programs import one_call
from robust_vit_jax.attacks.repair import PROBES
from robust_vit_jax.config.own_code import evaluation_keys, is_own_attack
from robust_vit_jax.data.grey import in_channels
from robust_vit_jax.evaluation.evaluator import Evaluator
from robust_vit_jax.evaluation.examples import Examples
from robust_vit_jax.evaluation.outputs import evaluate_into
from robust_vit_jax.evaluation.report import ModelFacts, Origins, Report
from robust_vit_jax.evaluation.report_upgrade import UNKNOWN_DIGEST
from robust_vit_jax.evaluation.victims import checked_model
from robust_vit_jax.experiment.build_data import (
    RunData,
    describe_reading,
    open_data,
    with_kept_photos,
)
from robust_vit_jax.experiment.build_evaluator import build_evaluator
from robust_vit_jax.experiment.build_examples import build_examples
from robust_vit_jax.experiment.build_source import open_source
from robust_vit_jax.experiment.open_model import open_model, open_program
from robust_vit_jax.experiment.out_of_memory import explain_evaluation_oom
from robust_vit_jax.experiment.outside_model import OutsideModel
from robust_vit_jax.experiment.overlap import choose_test_set, drawn_test_warnings
from robust_vit_jax.experiment.select_model import SelectedModel
from robust_vit_jax.experiment.training_record import training_curves, training_facts
from robust_vit_jax.experiment.user_code import NO_USER_CODE, UserCode
from robust_vit_jax.external.model import External
from robust_vit_jax.models.classifier import (
    Classifier,
    describe_preprocessing,
    model_digest,
    parameter_count,
)
from robust_vit_jax.models.custom import computes_in_16_bits
from robust_vit_jax.models.family import Untold
from robust_vit_jax.models.preprocessing import RAW
from robust_vit_jax.runs.metrics import Curves
from robust_vit_jax.runs.run import Run, open_run
from robust_vit_jax.runtime.console import log, warn
from robust_vit_jax.text import counted, format_length, printable
from robust_vit_jax.threat import checked_threat
from robust_vit_jax.weights.questions import Questions


def evaluate_run(config: ConfigDict, workdir: str | os.PathLike[str]) -> Report:
    """Evaluates the work directory's model or, where it has none, `model.pretrained`."""
    user_code = NO_USER_CODE.with_files(config, evaluation_keys(config))
    with open_run(config, workdir, "eval") as run, explain_evaluation_oom(config):
        program = open_program(run.config)
        data = open_data(run, open_source(run, training=False))
        if notes := describe_reading(
            run.config, dataclasses.replace(data.dataset, validation=None)
        ):
            log.info("Data: %s.", notes)
        return evaluate_selected_model(run, data, user_code, program)


def open_questions(config: ConfigDict, workdir: str) -> dict[str, Untold]:
    """Returns what `evaluate_run` would ask about the model."""
    with open_run(config, workdir, "eval") as run:
        try:
            program = open_program(run.config)
            open_model(run, open_data(run, open_source(run, training=False)), None, program)
        except Questions as error:
            return error.asked
    return {}


def evaluate_selected_model(
    run: Run, data: RunData, user_code: UserCode, program: External | None = None
) -> Report:
    """Evaluates the model that `open_model` returns, and writes the report to the directory."""
    config, workdir = run.config, run.folder
    selected: SelectedModel = open_model(run, data, user_code.module, program)
    takes = selected.model
    dataset = in_channels(data.dataset, takes.input_shape[2])
    data = dataclasses.replace(data, dataset=with_kept_photos(dataset, takes))
    tested = choose_test_set(run, selected, data)
    data = tested.data
    examples = build_examples(data, takes, data.test, data.dataset.test, selected.labels)
    evaluator = build_evaluator(config, user_code.evaluation_attacks)
    model: Model
    if isinstance(takes, OutsideModel):
        model, evaluator = _outside(takes.function, evaluator, examples, config)
    else:
        model = takes.replace(network=takes.network.clone(remat=config.remat))
        if computes_in_16_bits(takes.network):
            selected.warnings.append(
                "The module computes in 16 bits, whose rounding can blunt an attack. To be sure, "
                "evaluate its weights in a float32 module, with rv.evaluate."
            )
    if not run.saved:
        run.save_config()
    curves = run.curves() if selected.checkpoint else {}
    origins = _origins(selected, config, data, tested.overlap, curves)
    if not selected.checkpoint:
        log.info(
            "Testing %s on %s at %s ε = %s, with %s.",
            *(printable(origins["model"]["name"]), counted(len(data.test), "image")),
            *(config.threat.norm, format_length(config.threat.eps)),
            origins["data"]["preprocessing"],
        )
    warnings = [*selected.warnings, *tested.warnings, *selected.provenance.warnings]
    warnings += drawn_test_warnings(selected.trained, data) if selected.trained else []
    training = training_curves(selected, curves)
    before = None
    if config.eval.before and selected.checkpoint and isinstance(model, Classifier):
        before = selected.checkpoint.read_initial_model(model)
    with module_errors(), one_call():
        arguments = evaluator, model, examples, origins, warnings, training
        report = evaluate_into(workdir, *arguments, before=before)
    warn(report["warnings"])
    return report


def _outside(
    model: Model, evaluator: Evaluator, examples: Examples, config: ConfigDict
) -> tuple[Model, Evaluator]:
    """Checks a model as `rv.evaluate` does. Returns it, and an evaluator that suits it."""
    first = np.stack(list(examples.images(np.arange(min(PROBES, len(examples.indices))))))
    checked_threat(config.threat.norm, config.threat.eps, first[0].size, "threat.eps")
    victim, _ = examined(model, first)
    model, mesh = checked_model(model, victim, first), mesh_for(victim)
    precision = chosen_precision(config.eval.precision, model, mesh)
    return model, dataclasses.replace(evaluator, mesh=mesh, precision=precision)


def _model_facts(model: Classifier | OutsideModel, pretrained: str) -> tuple[ModelFacts, str]:
    """Returns the report's field `model`, and the model's preprocessing in words."""
    if isinstance(model, OutsideModel):
        name, count, digest = model.external.name, model.external.parameters, model.external.digest
        preprocessing = model.preprocessing.describe(model.input_shape[0])
        mean, std = model.normalization
    else:
        name, count, digest = model.name, parameter_count(model), model_digest(model)
        preprocessing = describe_preprocessing(model)
        mean, std = model.mean, model.std
    digest = digest or UNKNOWN_DIGEST
    facts = ModelFacts(name=name, parameters=count, pretrained=pretrained, digest=digest)
    if (mean, std) != RAW:
        facts["normalization"] = {"mean": list(mean), "std": list(std)}
    return facts, preprocessing


def _origins(
    selected: SelectedModel, config: ConfigDict, data: RunData, overlap: int | None, curves: Curves
) -> Origins:
    """Returns the report's fields that say where the model and the test images come from."""
    trained = selected.trained or config
    model, preprocessing = _model_facts(selected.model, trained.model.pretrained)
    stored = selected.checkpoint.metadata if selected.checkpoint else {}
    parts = {"objective": trained.objective, "attack": is_own_attack(trained.attack.name)}
    own = " and ".join(part for part, given in parts.items() if given)
    method = f"{trained.method}, with an own {own}" if own else trained.method
    path: Origins = {"images_path": config.data.dir} if config.data.name == "folder" else {}
    return {
        **path,
        "checkpoint": selected.origin,
        "method": method if stored else None,
        "training": training_facts(selected, curves, trained.log_every),
        "tested_training_images": overlap,
        "model": model,
        "data": {
            "name": config.data.name,
            "dir": config.data.dir,
            "subset": config.eval.subset,
            "extra_images": bool(stored.get("extra_fingerprint")),
            "test_examples": len(data.dataset.test),
            "preprocessing": preprocessing,
        },
    }
