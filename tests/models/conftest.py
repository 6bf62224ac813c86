import json

import pytest


@pytest.fixture
def model(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return "--model", tmp_path / "config.json"

    return write
