"""Takes the place of W&B's online calls. W&B itself runs offline, and what it writes is read as if it were uploaded."""

import json
import shlex
from dataclasses import dataclass, field
from glob import glob
from pathlib import Path
from unittest import mock

from wandb.errors import CommError
from wandb.sdk.wandb_init import ProtobufErrorHandler

from flight.tracking import offline

NO_PROBES = {
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


def values(items):
    """The keys and values of a record, with its nested keys as nested dicts."""
    found = {}
    for item in items:
        *outer, last = item.nested_key or [item.key]
        place = found
        for key in outer:
            place = place.setdefault(key, {})
        place[last] = json.loads(item.value_json)
    return found


@dataclass
class Stored:
    """A run as a server would hold it: rows are appended, and later values replace earlier ones."""

    start: object = None
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    artifacts: dict = field(default_factory=dict)
    exit_code: int | None = None

    @property
    def rounds(self):
        return [row["round"] for row in self.history]

    def add(self, record):
        match record.WhichOneof("record_type"):
            case "run":
                assert record.run.resume, "W&B appends a part only if it says that it resumes"
                self.start, self.config, self.exit_code = record.run, values(record.run.config.update), None
            case "config":
                self.config |= values(record.config.update)
            case "summary":
                self.summary |= values(record.summary.update)
            case "history":
                self.history.append(values(record.history.item) | {"_step": len(self.history)})
                self.summary |= self.history[-1]
            case "artifact":
                files = record.artifact.manifest.contents
                self.artifacts[record.artifact.name] = {
                    each.path: Path(each.local_path).read_bytes() for each in files
                }
            case "exit":
                self.exit_code = record.exit.exit_code


class Double:
    """Its `init` replaces `wandb.init`.

    Attributes:
        asked: The arguments of each call that asked to be online.
        runs: What has been uploaded, by id.
        down: Whether opening or finishing an online run is to fail.
    """

    def __init__(self, init):
        self._init, self.asked, self.runs, self.down = init, [], {}, False

    def init(self, **options):
        if options["mode"] != "online":
            return self._init(**options)
        self.asked.append(options)
        settings = options["settings"].clone()
        settings.update_from_dict(NO_PROBES | {"silent": True})
        changed = options | {"mode": "offline", "settings": settings, "entity": options["entity"] or "team"}
        pattern = f"{options['dir']}/wandb/offline-run-*"
        before = set(glob(pattern))

        def rename():
            (folder,) = map(Path, set(glob(pattern)) - before)
            return folder.rename(folder.with_name(f"run-{len(self.asked):08}-{options['id']}"))

        # This is where W&B learns that the server is away. Its process has taken the run's id by then.
        error = CommError("Timed out initializing run") if self.down else None
        try:
            with mock.patch.object(ProtobufErrorHandler, "to_exception", return_value=error):
                run = self._init(**changed)
        except CommError:
            rename()
            raise
        run.summary.update(self.runs.setdefault(run.id, Stored()).summary)
        return _Online(self, run, rename)

    def sync(self, command):
        """Upload the parts that a `wandb sync` command names, and leave the mark that it leaves."""
        program, verb, *words = shlex.split(command)
        assert (program, verb) == ("wandb", "sync")
        for folder in sorted(found for word in words for found in glob(word)):
            (path,) = Path(folder).glob("*.wandb")
            if not (mark := path.with_suffix(".wandb.synced")).exists():
                assert Path(folder).name.startswith("offline-") or "--include-online" in words
                self.receive(path)
                mark.touch()

    def receive(self, path):
        stored = self.runs.setdefault(path.stem.removeprefix("run-"), Stored())
        for record in offline._read(path):
            stored.add(record)


class _Online:
    offline = False

    def __init__(self, double, run, rename):
        self._double, self._run, self._rename = double, run, rename

    def __getattr__(self, name):
        return getattr(self._run, name)

    def finish(self, exit_code):
        self._run.finish(exit_code)
        (path,) = self._rename().glob("*.wandb")
        if not self._double.down:
            self._double.receive(path)
        elif self._run.settings.finish_timeout_raises:
            raise TimeoutError("Timed out finishing run.")
