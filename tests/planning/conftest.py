import pytest

from robust_vit_jax.planning import compiler
from tests.programs import AS_A_USER

INSTALLED = compiler.compiler_folder()  # Before the tests are given a cache of their own.


@pytest.fixture
def gpu_compiler(monkeypatch):
    monkeypatch.setattr(compiler, "compiler_folder", lambda: INSTALLED)
    if not compiler.has_compiler():
        pytest.skip("needs make gpu-compiler")
    for name, value in AS_A_USER.items():
        monkeypatch.setenv(name, value)
