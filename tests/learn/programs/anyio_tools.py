"""Files, a shell pipeline and a server of its own, under an event loop."""

import anyio


async def echo(stream):
    async with stream:
        await stream.send(await stream.receive())


async def main():
    print(sorted([path.name async for path in anyio.Path("data").iterdir()]))
    print((await anyio.run_process("sort data/notes.txt | wc -l")).stdout.decode().strip())
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, echo)
        async with await anyio.connect_tcp("127.0.0.1", listener.extra(anyio.abc.SocketAttribute.local_port)) as client:
            await client.send(b"ping")
            print(await client.receive())
        tasks.cancel_scope.cancel()


anyio.run(main)
