import pytest

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from tests.support.alerts import write_alert_settings


@pytest.mark.parametrize(
    "url", ["file:///SECRET", "https://me:SECRET@127.0.0.1/", "http://127.0.0.1:SECRET/"]
)
def test_invalid_webhook_is_refused_without_being_quoted(tmp_path, url):
    write_alert_settings(tmp_path, f'webhook = "{url}"')

    with pytest.raises(UserError, match=r"alerts\.webhook") as refusal:
        Workspace.open(tmp_path)

    assert "SECRET" not in str(refusal.value)
