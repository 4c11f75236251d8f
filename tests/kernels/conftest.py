import pytest
from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def loop_bounds_in_the_interpreter(monkeypatch):
    """Triton 3.6's interpreter reads a loop bound with int() of a one-element array, which numpy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
