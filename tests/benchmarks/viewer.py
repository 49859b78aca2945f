"""A viewer without a browser: it says to the dashboard what a page says, and draws nothing.

So it asks as often as the quickest browser could, and its times are the server's.
"""

import asyncio
import json
import re
import statistics
import time
from pathlib import Path

from measuring import print_row
from tornado.httpclient import AsyncHTTPClient
from tornado.websocket import websocket_connect

_TIMEOUT_S = 60


class Viewer:
    def __init__(self):
        self._models = {}

    @classmethod
    async def open(cls, url, view):
        """Returns once the view has come."""
        viewer = cls()
        page = await AsyncHTTPClient().fetch(f"{url}?view={view}", request_timeout=_TIMEOUT_S)
        token = re.search(r'"token":\s*"([^"]+)"', page.body.decode())[1]
        viewer._socket = await websocket_connect(
            f"ws{url.removeprefix('http')}ws", subprotocols=["bokeh", token], max_message_size=2**30
        )
        # As in a browser. Otherwise each request's last part waits 40 ms for an acknowledgement.
        viewer._socket.protocol.set_nodelay(True)
        await viewer._receive('"ACK"')
        await viewer._send("PULL-DOC-REQ", {})
        json.loads(await viewer._receive('"roots"', whole=False), object_hook=viewer._note)
        await viewer._raise("document_ready")
        await viewer._receive('class=\\"status')
        return viewer

    def close(self):
        self._socket.close()

    async def refresh(self):
        """Ask for a refresh as a page does, and return the changes."""
        await self._raise(
            "data_event", model=self._models["RefreshRequester"], data={"type": "map"}
        )
        return await self._receive('"esm_event"')

    async def zoom(self, start_s, end_s):
        await self._raise("rangesupdate", model=self._models["Figure"], x0=start_s, x1=end_s)
        return await self._receive('"ColumnDataChanged"', '"attr":"data"', '"attr":"markup"')

    def _note(self, entry):
        if entry.get("type") == "object" and "id" in entry:
            name = entry.get("attributes", {}).get("class_name", entry["name"])
            self._models[name] = {"id": entry["id"]}
        return entry

    async def _raise(self, name, **values):
        event = {"type": "event", "name": name, "values": {"type": "map"}}
        event["values"]["entries"] = list(values.items())
        sent = {"kind": "MessageSent", "msg_type": "bokeh_event", "msg_data": event}
        await self._send("PATCH-DOC", {"events": [sent]})

    async def _send(self, kind, content):
        for part in ({"msgid": "0", "msgtype": kind}, {}, content):
            await self._socket.write_message(json.dumps(part))

    async def _receive(self, *signs, whole=True):
        """All text up to a frame with one of the signs, or only that frame."""
        text = ""
        while not any(sign in text for sign in signs):
            async with asyncio.timeout(_TIMEOUT_S):
                frame = await self._socket.read_message()
            assert frame is not None, "the dashboard hung up"
            text += frame if isinstance(frame, str) else ""
        assert "could not be refreshed" not in text, text[-3000:]
        return text if whole else frame


async def timed_ms(work):
    start = time.monotonic()
    await work
    return 1000 * (time.monotonic() - start)


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def print_growth(measure, tenth, full, limit=None, judge=statistics.median):
    """A row for a figure's samples at full size, with its ratio to that at a tenth."""
    figure = judge(full)
    spread = f"{min(full):,.0f} to {max(full):,.0f}" if len(full) > 1 else ""
    growth = figure / judge(tenth)
    met = growth <= 10 and (limit is None or figure <= limit)
    target = "" if limit is None else f"{limit:,}"
    print_row(f"{measure} (x{growth:.1f})", f"{figure:,.0f}", spread, target, met)
