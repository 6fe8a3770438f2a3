"""Making backups, and reading them or data folders for a new committee."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from pbftnet.admin.bootstrap import local_members, refuse_to_overwrite
from pbftnet.admin.status import survey
from pbftnet.client.client import connect
from pbftnet.config.file import CONFIG_NAME, Config, load_config
from pbftnet.errors import ConfigError, PbftnetError, StorageError
from pbftnet.files import shortage
from pbftnet.history.backup_file import open_backup, write_backup
from pbftnet.history.fetching import fetch_backup
from pbftnet.history.folders import open_folder
from pbftnet.history.founding import Inheritance
from pbftnet.history.past import Past, combine
from pbftnet.history.replay import is_state_saved, last_state
from pbftnet.keys import Key
from pbftnet.node.daemon import load_application
from pbftnet.storage.folder import has_history

_SURVEY_S = 5.0


@contextmanager
def open_past(paths: Sequence[Path], *, must_be_stopped: bool = False) -> Iterator[Past]:
    """Backups or data folders of one committee, as one past."""
    with _explaining_os_errors(), ExitStack() as stack:
        pasts = []
        for path in paths:
            if path.is_dir():
                past = stack.enter_context(open_folder(path, must_be_stopped=must_be_stopped))
                pasts.append(_with_its_app(past, path.absolute().parent.parent / CONFIG_NAME))
            else:
                pasts.append(stack.enter_context(open_backup(path)))
        yield combine(pasts)


async def back_up_committee(path: Path, config: Config, timeout: float) -> None:
    refuse_to_overwrite([path])
    ids = local_members(config)
    async with connect(config, config.node_key_path(ids[-1])) as client:
        found = await survey(client, min(timeout, _SURVEY_S))
        if sum(each.is_serving for each in found.voters.values()) < found.committee.quorum:
            held = [each for each in map(config.data_path, ids) if each.is_dir()]
            options = " ".join(f"--data {os.path.relpath(e)}" for e in held if has_history(e))
            raise PbftnetError(
                f"there is no quorum: {found.obstacle}. To back up what nodes hold, stop them and "
                f"add {options or '--data FOLDER'}."
            )
        with _explaining_os_errors():
            await fetch_backup(path, client, Key.load(config.node_key_path(ids[-1])), timeout)


def back_up_folders(path: Path, folders: Sequence[Path]) -> None:
    refuse_to_overwrite([path])
    with open_past(folders, must_be_stopped=True) as past:
        past.verify()
        write_backup(path, past)


def inherit(past: Past, app: str | None) -> Inheritance:
    """Its last state. The application's code is loaded only where something must be replayed."""
    past.verify()
    app, name = app or past.outline.app, past.outline.application
    is_known = app == past.outline.app and (app is not None or name == "KeyValue")
    if is_known and is_state_saved(past):
        return Inheritance(*last_state(past, None), app)
    application = load_application(app)
    if name and name not in (each.__name__ for each in application.__mro__):
        raise ConfigError(
            f"{past.name} holds the state of {name}, and not of {application.__name__}. "
            "Name that class, or one derived from it, with --app."
        )
    if name and is_state_saved(past):
        return Inheritance(*last_state(past, None), app)
    try:
        return Inheritance(*last_state(past, application()), app)
    except PbftnetError as error:
        if app or name or isinstance(error, StorageError):
            raise
        raise ConfigError(
            f"{past.name} is not of the default application. Name its own with --app."
        ) from error


def _with_its_app(past: Past, config_path: Path) -> Past:
    """A data folder does not name its application, but the committee file above it may."""
    try:
        config = load_config(config_path)
    except ConfigError:
        return past
    if config.committee.id != past.committee_id or config.app is None:
        return past
    name = config.app.rpartition(":")[2].rpartition(".")[2]
    return replace(past, outline=structs.replace(past.outline, app=config.app, application=name))


@contextmanager
def _explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError, PbftnetError:
        raise
    except OSError as error:
        # A draft's name means nothing to the user.
        path = Path(error.filename or "")
        place = path.parent if path.suffix == ".tmp" else path
        text = f"cannot use {place}: {error.strerror}" if error.filename else str(error)
        kind = ConfigError if error.errno in (errno.ENOENT, errno.EACCES) else StorageError
        raise shortage(error) or kind(text) from None
