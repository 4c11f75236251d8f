"""Runs a client command as a real process, while this one's event loop serves it."""

import asyncio
import os
import subprocess

from tests.running import BATON


async def baton(*args, env=None, **options):
    argv, env = [*BATON, *map(str, args)], os.environ | (env or {})
    return await asyncio.to_thread(
        subprocess.run, argv, env=env, capture_output=True, text=True, timeout=120, **options
    )
