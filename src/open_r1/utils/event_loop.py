"""One event loop, on a thread of its own, for users' async functions."""

import asyncio
import threading


def running_event_loop(name: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop
