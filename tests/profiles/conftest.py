import pytest

import thunderlab


@pytest.fixture
def opened(tmp_path):
    """The one rank of a built profile."""

    def rank(built):
        return thunderlab.load(built.save(tmp_path / "built.json")).report["profile"]["ranks"][0]

    return rank
