"""Small models for the attacks. They are pytrees, so that tests share their compilations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

KEY = jax.random.key(0)
SHAPE = (4, 4, 3)
DUAL_ORDERS = {"linf": 1, "l2": 2, "l1": np.inf}


def _linear(weights, x):
    return (x.reshape(len(x), -1) - 0.5) @ weights


def linear_problem(classes=10, count=120, shape=SHAPE):
    """A linear model, images far enough inside the box, and labels that are mostly right."""
    random = np.random.default_rng(0)
    weights = random.standard_normal((np.prod(shape), classes)).astype(np.float32)
    images = random.uniform(0.25, 0.75, (count, *shape)).astype(np.float32)
    labels = _linear(weights, images).argmax(axis=-1)
    labels[::10] = (labels[::10] + 1) % classes
    return jax.tree_util.Partial(_linear, weights), images, labels


def distances(model, images, labels, norm):
    """From each image to a linear model's nearest boundary; negative if it is misclassified."""
    weights = model.args[0].astype(np.float64)
    logits, found = _linear(weights, images), np.full(len(labels), np.inf)
    for (row, label), rival in itertools.product(enumerate(labels), range(weights.shape[1])):
        if rival != label:
            slope = np.linalg.norm(weights[:, label] - weights[:, rival], DUAL_ORDERS[norm])
            found[row] = min(found[row], (logits[row, label] - logits[row, rival]) / slope)
    return found


def survivors(model, adversarial, images, labels, eps, norm="linf"):
    """Which images the model still gets right, once they are known to be within the threat."""
    adversarial = np.asarray(adversarial)
    delta = (adversarial.astype(np.float64) - images).reshape(len(images), -1)
    assert np.linalg.norm(delta, float(norm[1:]), axis=1).max() <= eps + 1e-6
    assert 0 <= adversarial.min() <= adversarial.max() <= 1
    return np.asarray(model(jnp.asarray(adversarial)).argmax(axis=-1) == labels)
