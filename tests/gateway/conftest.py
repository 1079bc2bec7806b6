import pytest

from gateway.stand_in import TOKEN, StandIn


@pytest.fixture
def api(tmp_path):
    with StandIn(tmp_path) as api:
        yield api


@pytest.fixture
def confined(project, api):
    """Run code that may GET and POST below /v1/ with the secret API_TOKEN. In it, URL is the stand-in's."""
    project.environment |= {"API_TOKEN": TOKEN, "SSL_CERT_FILE": str(api.trust)}

    def run(code, policy="", **keywords):
        rules = f"secret=API_TOKEN|{api.url}\nhttp=ALLOW|GET,HEAD,POST|{api.url}/v1/*\nenv=URL={api.url}\n"
        return project.run(code, f"{rules}python-import=*\npython-api=ALLOW:threads\n{policy}", **keywords)

    return run
