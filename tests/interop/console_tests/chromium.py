"""Starts the browser."""

import fcntl
import json
import os
import select
import signal
from pathlib import Path

from .expect import DEADLINE_SECONDS


class Browser:
    """Chromium, spoken to in the DevTools protocol over a pair of pipes."""

    def __init__(self, program, folder):
        flags = ["--headless", "--remote-debugging-pipe", f"--user-data-dir={folder}/profile", "--no-first-run"]
        flags += [f"--disable-{name}" for name in ("gpu", "quic", "sync", "dev-shm-usage", "extensions")]
        flags += [
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--hide-scrollbars",
        ]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        commands, self.commands = os.pipe()
        self.replies, replies = os.pipe()
        # Chromium wants its ends as 3 and 4, so they first move clear of those.
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 5) for end in (commands, replies)]
        self.log = Path(folder, "chromium.log")
        actions = [(os.POSIX_SPAWN_DUP2, ends[0], 3), (os.POSIX_SPAWN_DUP2, ends[1], 4)]
        actions += [(os.POSIX_SPAWN_OPEN, 2, str(self.log), os.O_WRONLY | os.O_CREAT, 0o600)]
        actions += [(os.POSIX_SPAWN_DUP2, 2, 1)]
        environment = {"HOME": folder, "PATH": os.defpath}
        arguments = [program, *flags, "about:blank"]
        self.pid = os.posix_spawn(program, arguments, environment, file_actions=actions, setpgroup=0)
        for end in (commands, replies, *ends):
            os.close(end)
        self.unread = b""
        self.last_id = 0
        self.events = []

    def send(self, method, session=None, /, **params):
        self.last_id += 1
        command = {"id": self.last_id, "method": method, "params": params} | ({"sessionId": session} if session else {})
        os.write(self.commands, json.dumps(command).encode() + b"\0")
        while (message := self.receive()).get("id") != self.last_id:
            self.events.append(message)
        if "error" in message:
            raise AssertionError(f"{method}: {message['error']}")
        return message["result"]

    def receive(self):
        while b"\0" not in self.unread:
            is_ready = select.select([self.replies], [], [], DEADLINE_SECONDS)[0]
            if not (is_ready and (more := os.read(self.replies, 1 << 20))):
                raise AssertionError(f"Chromium does not answer:\n{self.log.read_text(errors='replace')[-4000:]}")
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def close(self):
        os.killpg(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
