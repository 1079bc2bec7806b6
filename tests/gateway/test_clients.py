"""Real clients use the secret with no change to the program, and never see it."""

import base64
import importlib.util
import shutil
import subprocess
import zipfile

import pytest

from gateway.stand_in import TOKEN
from support.host import cannot_run
from support.offline import NO_REPORTING

pytestmark = pytest.mark.kernel

PYTHON_CLIENTS = """
    import asyncio, io, os, ssl, urllib.request
    import aiohttp, certifi, httpx, pycurl, requests

    url, headers = os.environ["URL"] + "/v1/echo", {"Authorization": "Bearer " + os.environ["API_TOKEN"]}

    async def with_aiohttp():
        async with aiohttp.ClientSession() as session, session.get(url, headers=headers) as response:
            return await response.text()

    def with_pycurl():
        curl = pycurl.Curl()
        curl.setopt(curl.URL, url)
        curl.setopt(curl.HTTPHEADER, ["Authorization: " + headers["Authorization"]])
        return curl.perform_rs()

    request = urllib.request.Request(url, headers=headers)
    answers = [
        urllib.request.urlopen(request).read().decode(),
        urllib.request.urlopen(request, context=ssl.create_default_context(cafile=certifi.where())).read().decode(),
        requests.get(url, headers=headers).text,
        httpx.get(url, headers=headers).text,
        asyncio.run(with_aiohttp()),
        with_pycurl(),
    ]
    assert answers == [f"<{headers['Authorization']}>"] * 6, answers
    print(os.environ["API_TOKEN"])
"""


def needs(*names):
    for name in names:
        if not (shutil.which(name) or importlib.util.find_spec(name)):
            cannot_run(f"{name} is not installed")


def tokens(api):
    return [request.headers["Authorization"] for request in api.seen]


def test_python_libraries(confined, api):
    placeholder = confined(PYTHON_CLIENTS, "python-api=ALLOW:native").output
    assert tokens(api) == [f"Bearer {TOKEN}"] * 6 and placeholder.startswith("pinfold_")


def test_on_each_provider_the_server_gets_the_secret_and_the_program_does_not(confined, api, provider):
    code = """
        import os, urllib.request
        headers = {"Authorization": os.environ["API_TOKEN"]}
        request = urllib.request.Request(os.environ["URL"] + "/v1/echo", None, headers)
        print(urllib.request.urlopen(request).read().decode() == f"<{os.environ['API_TOKEN']}>")
    """
    result = confined(code, provider=provider)
    assert (result.output, result.stderr, tokens(api)) == ("True", "", [TOKEN])


def test_bodies_stream_and_connections_are_kept(confined, api):
    code = """
        import os, requests
        url, session = os.environ["URL"] + "/v1/", requests.Session()
        assert session.post(url + "upload", data=bytes(30 << 20)).text == f"ok {30 << 20}"
        assert session.post(url + "upload", data=(b"abc" for _ in range(1000))).text == "ok 3000"
        assert session.head(url + "download?0").status_code == 200
        download = session.get(url + "download?20")
        assert download.content == bytes(range(256)) * 4096 * 20 and download.headers["Content-Length"] == str(20 << 20)
        early, pieces = b"", session.get(url + "events", stream=True).iter_content(None)
        while early != b"data: first\\n\\nword":  # The server sends the rest only when told to.
            early += next(pieces)
        requests.get(url + "go-on")
        assert b"".join(pieces) == b" late"
        try:
            requests.get(url + "cut")
        except requests.exceptions.RequestException:
            print("a cut response is an error")
    """
    assert confined(code).output == "a cut response is an error"
    assert len({request.port for request in api.seen[:5]}) == 1


def test_curl_with_basic_authentication_and_a_large_upload(confined, project, api):
    confined("", "exec=curl, sh, head")
    script = """
        curl -sS -u "me:$API_TOKEN" "$URL/v1/echo" && printf 'me:%s\\n' "$API_TOKEN"
        head -c 5000000 /dev/zero > "$TMPDIR/zeros"
        curl -sS --data-binary "@$TMPDIR/zeros" "$URL/v1/upload" "$URL/v1/too-large"
        curl -sS -X PUT --data-binary "@$TMPDIR/zeros" -H Expect: "$URL/v1/upload"
    """
    echo, rest = project.pinfold("exec", "sh", "-c", script).output.split("\n", 1)
    encoded, _, plain = echo.removeprefix("<Basic ").partition(">")
    assert base64.b64decode(encoded).decode() == plain
    assert base64.b64decode(tokens(api)[0].split()[1]).decode() == f"me:{TOKEN}"
    assert rest.startswith("ok 5000000too largepinfold: ") and f"http=ALLOW|PUT|{api.url}/v1/upload" in rest


@pytest.mark.slow
def test_git_pip_and_node(confined, project, api):
    needs("git", "node", "pip")
    for command in (
        "init -q -b main source",
        "-C source -c user.name=a -c user.email=a@b commit -q --allow-empty -m a",
    ):
        subprocess.run(["git", *command.split()], cwd=api.files, check=True)
    subprocess.run(["git", "-C", "source", "update-server-info"], cwd=api.files, check=True)
    with zipfile.ZipFile(api.files / "toy-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("toy-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
        wheel.writestr("toy-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    confined("", f"http=ALLOW|GET|{api.url}/files/*\nexpose-rw=.\npython-api=ALLOW:*\nenv=PATH=${{PATH}}")
    script = """set -e
        git -c http.extraHeader="Authorization: Bearer $API_TOKEN" clone -q "$URL/files/source/.git" copy
        python -m pip download -q --no-index --no-cache-dir "https://me:$API_TOKEN@${URL#*//}/files/toy-1-py3-none-any.whl"
        node -e 'fetch(process.env.URL + "/v1/a", {headers: {Authorization: process.env.API_TOKEN}})
                 .then(response => response.text()).then(console.log)'
    """
    assert project.pinfold("run", "-c", f"import os; os.system({script!r})").output == "ok 0"
    assert (project / "copy/.git").is_dir() and (project / "toy-1-py3-none-any.whl").is_file()
    assert set(tokens(api)) == {f"Bearer {TOKEN}", f"Basic {base64.b64encode(f'me:{TOKEN}'.encode()).decode()}", TOKEN}


@pytest.mark.slow
def test_the_sdks_of_openai_and_anthropic(confined, api):
    needs("openai", "anthropic")
    code = """
        import os, anthropic, openai
        url, key, messages = os.environ["URL"], os.environ["API_TOKEN"], [{"role": "user", "content": "hi"}]
        chat = openai.OpenAI(base_url=url + "/v1", api_key=key).chat
        chunks = chat.completions.create(model="m", messages=messages, stream=True)
        print("".join(chunk.choices[0].delta.content for chunk in chunks))
        client = anthropic.Anthropic(base_url=url, api_key=key)
        print(client.messages.create(model="m", max_tokens=1, messages=messages).content[0].text)
    """
    quiet = "".join(f"env={name}={value}\n" for name, value in NO_REPORTING.items())
    assert confined(code, quiet + "python-api=ALLOW:*", timeout=110).output == "hello\nhello"
    sent = [request.headers["X-Api-Key"] or request.headers["Authorization"] for request in api.seen]
    assert [key.removeprefix("Bearer ") for key in sent] == [TOKEN, TOKEN]
