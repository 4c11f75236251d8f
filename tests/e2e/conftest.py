import pytest

from tests.models.tiny import tiny_model
from tests.router.text_models import write_model


@pytest.fixture(scope="session")
def tiny_text_model(tmp_path_factory):
    """The folder of a tiny random Qwen2 with a tokenizer, which starts quickly and can meet stop strings."""
    folder = write_model("qwen2", tmp_path_factory.mktemp("tiny-text"))
    tiny_model("qwen2", folder, vocab_size=256)
    return folder
