"""A data-analysis service. Each user has a sandbox, a directory of files, and variables that outlive the sandbox."""

import asyncio
import contextlib
import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

import pinfold

POLICY = pinfold.Policy.load(Path(__file__).with_name("service.policy"))
DATA = Path(os.environ.get("SERVICE_DATA", "service-data")).resolve()
IDLE_SECONDS = float(os.environ.get("SERVICE_IDLE_SECONDS", "300"))
MAX_BYTES = 50_000_000  # Of an upload or a download.


class User:
    def __init__(self, directory: Path):
        self.workspace = directory / "files"
        self.saved = directory / "variables"  # Outside the workspace, where the user's code cannot reach it.
        self.turn = asyncio.Lock()
        self.eviction: asyncio.Task | None = None
        self.new_interpreter()

    def new_interpreter(self):
        """Its sandbox starts with the first run. Its files can be used without one."""
        self.python = pinfold.AsyncInterpreter(POLICY, workspace=self.workspace, template=app.state.template)
        self.has_variables = False

    async def run(self, code: str, send):
        async with self.turn:
            if self.eviction:
                self.eviction.cancel()
            try:
                if not self.has_variables:
                    await self.load(send)
                result = await self.python.run(code, on_output=lambda stream, text: send({stream: text}))
                send({"result": result.text, "ok": result.error is None, "files": result.files})
                if result.state_lost:
                    self.has_variables = False  # The next run gets the saved ones back.
                elif names := await self.python.save(self.saved):
                    send({"warning": f"These variables cannot be saved: {', '.join(names)}"})
            except Exception as error:  # The user's code can make saving fail in any way.
                send({"warning": f"This run's variables were not saved: {error}"})
            finally:
                self.eviction = start(self.evict(after=IDLE_SECONDS))

    async def load(self, send):
        try:
            await self.python.load(self.saved)
        except FileNotFoundError:
            pass
        except pinfold.SandBoxError as error:
            self.saved.replace(self.saved.with_suffix(".unreadable"))
            send({"warning": f"The saved variables were set aside: {error}"})
        self.has_variables = True

    async def evict(self, after: float):
        await asyncio.sleep(after)
        async with self.turn:
            await self.python.close()
            self.new_interpreter()


users: dict[Path, User] = {}
tasks: set[asyncio.Task] = set()  # The event loop holds its tasks only weakly.


def start(work) -> asyncio.Task:
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)
    return task


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    with pinfold.Template(preload=["pandas", "matplotlib.pyplot", "openpyxl"]) as app.state.template:
        yield
        await asyncio.gather(*(user.evict(after=0) for user in users.values()))


app = FastAPI(lifespan=lifespan)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])  # Against DNS rebinding.


def directory_of(token: str) -> Path:
    return DATA / hashlib.sha256(token.encode()).hexdigest()


async def authenticate(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> User:
    directory = directory_of(bearer.credentials)
    if not directory.is_dir():
        raise HTTPException(401, "unknown token")
    if directory not in users:
        users[directory] = User(directory)
    return users[directory]


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BYTES:
            raise HTTPException(413, f"a request may have at most {MAX_BYTES:,} bytes")
    return bytes(body)


CurrentUser = Annotated[User, Depends(authenticate)]


@app.exception_handler(OSError)
@app.exception_handler(ValueError)
async def explain(request: Request, error: Exception):
    """What `files` raises for a missing file, a link, or a path that leaves the workspace. Also text not in UTF-8."""
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, FileNotFoundError) else 400)


@app.post("/users", response_class=PlainTextResponse)
async def sign_up():
    token = secrets.token_urlsafe()
    directory_of(token).mkdir(mode=0o700, parents=True)
    return token


@app.put("/files/{path:path}", status_code=204)
async def upload(path: str, request: Request, user: CurrentUser):
    data = await read_body(request)
    await user.python.files.write(path, data)


@app.get("/files/{path:path}")
async def download(path: str, user: CurrentUser):
    # Never FileResponse, which would follow a link that the code had made. Nor may a browser show the file as a page.
    data = await user.python.files.read(path, max_bytes=MAX_BYTES)
    return Response(data, media_type="application/octet-stream", headers={"Content-Disposition": "attachment"})


@app.post("/run")
async def run(request: Request, user: CurrentUser):
    """Answers with one line of JSON for each event. The run goes on if the client leaves."""
    code, events = (await read_body(request)).decode(), asyncio.Queue()
    start(user.run(code, events.put_nowait)).add_done_callback(lambda _: events.put_nowait(None))

    async def lines():
        while event := await events.get():
            yield json.dumps(event) + "\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=8000)
