"""Copies of metrics.jsonl for other viewers. Only rank 0 builds these.

A logger is a class that takes `folder`, `config` and `step`, and has `log(line)` and `close(ok)`.
It may also have `log_media(step, name, path)`, for a .txt or .png file that a task has logged,
and `close_preempted()`, which replaces `close` when a scheduler's signal has stopped the run.
"""

import html
import logging
import secrets
import ssl
import textwrap
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from muster.errors import InputError, require

from .files import read_json, write_json

log = logging.getLogger(__name__)

CLOSE_SECONDS = 60.0
ANSWER_SECONDS = 5.0


class Loggers:
    """All of a run's loggers. One that fails is named once and dropped, and training goes on."""

    def __init__(
        self,
        makers: Mapping[str, Callable[..., Any]],
        folder: Path,
        config: Mapping[str, Any],
        step: int,
    ) -> None:
        self.loggers: dict[str, Any] = {}
        self.failed: set[str] = set()
        for name, make in makers.items():
            with self._guard(name):
                self.loggers[name] = make(folder=folder, config=config, step=step)

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self.failed:
                reason = error if isinstance(error, InputError) else repr(error)
                log.warning("Logger %s is off; metrics.jsonl has every line. %s", name, reason)
            self.failed.add(name)

    def log(self, line: Mapping[str, Any]) -> None:
        for name, logger in self.loggers.items():
            if name not in self.failed:
                with self._guard(name):
                    logger.log({key: value for key, value in line.items() if value is not None})

    def log_media(self, step: int, name: str, path: Path) -> None:
        for key, logger in self.loggers.items():
            if key not in self.failed and hasattr(logger, "log_media"):
                with self._guard(key):
                    logger.log_media(step, name, path)

    def close(self, ok: bool, preempted: bool = False) -> None:
        """Flushes. A failed logger is closed too, to keep what it took before it failed."""
        for name in list(self.loggers):
            # An upload to a server that is gone never ends, and would hold the job's nodes.
            closing = threading.Thread(target=self._close, args=(name, ok, preempted), daemon=True)
            closing.start()
            closing.join(CLOSE_SECONDS)
            if closing.is_alive():
                log.warning("Logger %s did not finish in %g s; going on.", name, CLOSE_SECONDS)

    def _close(self, name: str, ok: bool, preempted: bool) -> None:
        logger = self.loggers.pop(name)
        with self._guard(name):
            if preempted and hasattr(logger, "close_preempted"):
                logger.close_preempted()
            else:
                logger.close(ok)


class TensorBoard:
    """Writes `tensorboard/` in the run folder."""

    def __init__(self, folder: Path, config: Mapping[str, Any], step: int) -> None:
        require("tensorboard", "tensorboard")
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.writer = EventFileWriter(str(folder / "tensorboard"))
        # Makes TensorBoard forget what a killed start logged after its last checkpoint.
        self._write(step=step + 1, session_log={"status": SessionLog.START})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self.writer.add_event(Event(wall_time=time.time(), **fields))
        self.writer.flush()  # A resume does not repeat the lines before its checkpoint.

    def log(self, line: Mapping[str, Any]) -> None:
        scalars = [
            {"tag": key, "simple_value": value}
            for key, value in line.items()
            if key != "step" and isinstance(value, int | float)
        ]
        self._write(step=line["step"], summary={"value": scalars})

    def log_media(self, step: int, name: str, path: Path) -> None:
        value: dict[str, Any] = {"tag": name}
        if path.suffix == ".png":
            value["image"] = {"encoded_image_string": path.read_bytes()}
        else:
            # TensorBoard reads Markdown, in which an indented block stays as it is.
            text = textwrap.indent(path.read_text(encoding="utf-8"), "    ")
            value["tensor"] = {"dtype": "DT_STRING", "string_val": [text.encode()]}
            value["metadata"] = {"plugin_data": {"plugin_name": "text"}}
        self._write(step=step, summary={"value": [value]})

    def close(self, ok: bool) -> None:
        self.writer.close()


def answers(url: str, proxies: Mapping[str, str]) -> bool:
    """Whether the web server answers at all within ANSWER_SECONDS."""
    answered = threading.Event()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(dict(proxies)))

    def ask() -> None:
        try:
            opener.open(url, timeout=ANSWER_SECONDS).close()
        except urllib.error.HTTPError:
            pass  # "Not found" is an answer too.
        except OSError as error:
            # So is a certificate that this Python does not know. W&B has its own list.
            if not isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError):
                return
        answered.set()

    # In a thread, because a socket's timeout does not cover looking up the name.
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(ANSWER_SECONDS)
    return answered.is_set()


class WandB:
    """Logs to Weights & Biases. `options` go to `wandb.init`."""

    def __init__(self, folder: Path, config: Mapping[str, Any], step: int, **options: Any) -> None:
        self.wandb = require("wandb", "wandb")
        file = folder / "wandb" / "id.json"
        if not file.exists():
            write_json(file, {"id": secrets.token_hex(8)})
        sweep = folder.parent.name if (folder.parent / "sweep.json").exists() else None
        defaults = {
            "id": read_json(file)["id"],
            "resume": "allow",
            "dir": str(folder),
            "name": f"{sweep}/{folder.name}" if sweep else folder.name,
            "group": sweep,
            "config": dict(config),
        }
        given = {key: value for key, value in options.items() if value is not None}
        self.options = defaults | given
        if "mode" not in given and self._is_cut_off():
            self.options["mode"] = "offline"
            log.warning(
                "W&B's server does not answer, so this start is logged offline. To upload it, "
                f"run `wandb sync` on the offline-run folders in {folder / 'wandb'}."
            )
        self._open()

    def _is_cut_off(self) -> bool:
        """Whether `wandb.init` would keep all ranks waiting for 90 s, and then fail."""
        own = self.options.get("settings", {})
        settings = dict(self.wandb.setup().settings) | dict(own)
        if settings["mode"] != "online":
            return False
        proxies = urllib.request.getproxies()
        for scheme in ("http", "https"):
            if proxy := settings[f"{scheme}_proxy"]:
                proxies[scheme] = proxy
        return not answers(settings["base_url"], proxies)

    def _open(self) -> None:
        self.run = self.wandb.init(**self.options)
        # W&B drops lines whose own step goes back, as it does after a kill. Ours is a plain column.
        self.run.define_metric("*", step_metric="step")

    def log(self, line: Mapping[str, Any]) -> None:
        self.run.log(dict(line))

    def log_media(self, step: int, name: str, path: Path) -> None:
        if path.suffix == ".png":
            media = self.wandb.Image(str(path))
        else:
            media = self.wandb.Html(f"<pre>{html.escape(path.read_text(encoding='utf-8'))}</pre>")
        self.run.log({"step": step, name: media})

    def close(self, ok: bool) -> None:
        self.run.finish(exit_code=0 if ok else 1)
        self.wandb.teardown()  # Its exit hook would do this, but a rank leaves through os._exit.

    def close_preempted(self) -> None:
        """Has W&B show the run as preempted, not as failed."""
        try:
            self.run.mark_preempting()
            self.close(ok=False)
        except Exception:
            # SLURM's SIGTERM has also ended W&B's own process, which reported a failure.
            with suppress(Exception, SystemExit):
                self.wandb.teardown()
            self._open()
            self.run.mark_preempting()
            self.close(ok=False)
