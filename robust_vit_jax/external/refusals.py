"""The messages for a model that its library cannot build as it was trained."""

from collections.abc import Collection

from robust_vit_jax.errors import UserError, first_line
from robust_vit_jax.text import printable


def cannot_open(source: str, part: str, error: Exception) -> UserError:
    """Returns the error for what a library raised on a part of a model's files."""
    return refusal(
        source, f"{part} cannot be used ({type(error).__name__}: {first_line(error)[:200]})"
    )


def refusal(source: str, cause: str, cure: str = "") -> UserError:
    """Returns the error for a model that only its owner's code can build."""
    other = f"{cure}, or build" if cure else "Build"
    return UserError(
        printable(
            f"Cannot open {source}: {cause}. {other} the model in a function of your own, and give "
            "that as FILE.py:FUNCTION."
        )
    )


def misfit(missing: Collection[str], misshapen: Collection[str], extra: Collection[str]) -> str:
    """Says how a file's tensors differ from a module's, or returns "" if they do not."""
    groups = {"missing": missing, "of another shape": misshapen, "left over": extra}
    return ", and ".join(
        f"{len(names)} {'tensors are' if len(names) > 1 else 'tensor is'} {fault} ({min(names)})"
        for fault, names in groups.items()
        if names
    )
