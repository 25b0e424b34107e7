"""Models on the Hugging Face hub: downloading one by its name, and uploading an export."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from toolkit.runs.checkpoints import MANIFEST
from toolkit.runs.folder import FINAL, RUN_FILE
from toolkit.support.files import local_path
from toolkit.support.findings import UserError
from toolkit.support.redaction import MASK

_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(@.+)?")
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
_SAFETENSORS = ("model*.safetensors", "adapter_model.safetensors")
_WEIGHTS = re.compile(r"[^/]*\.(safetensors|gguf)|pytorch_model.*\.bin")
_BESIDE_WEIGHTS = re.compile(
    r"(\w+_)?config\.json|.*\.index\.json|tokenizer\.(json|model)|vocab\.json|merges\.txt"
    r"|special_tokens_map\.json|added_tokens\.json|chat_template\.\w+|README\.md|(LICENSE|NOTICE).*"
    r"|(configuration|modeling|tokenization|\w*processing)_\w+\.py|Modelfile|template|params|\..*"
)
_WRITE_TOKEN = "Set HF_TOKEN to a token with write access, or run `hf auth login`."


def located(name: str, say: Callable[[str], None]) -> str:
    """`name`, or for a hub name its downloaded folder. Under a local folder, a name is a path."""
    if not (match := _NAME.fullmatch(name)) or Path(match[1]).exists():
        return name
    from toolkit.data.model_source import ModelSource  # `--help` must not import numpy.

    say(f"Reading {name} from the hub")
    source = ModelSource("The model", name, "Give a run, a model's folder or a hub name.")
    folder = source.download(*_SMALL_FILES, *_SAFETENSORS)
    if not any(folder.glob("*.safetensors")):
        folder = source.download("pytorch_model*.bin")
    return str(folder)


def find_export(name: str) -> Path:
    """What an earlier `toolkit export` wrote. Another folder may hold data, so it is refused."""
    path = local_path(name).resolve()
    if path.is_file() and path.suffix == ".gguf":
        return path
    in_a_run = path.name == FINAL and (path.parent / RUN_FILE).exists()
    names = {entry.name for entry in path.iterdir()} if path.is_dir() else set()
    fix = "Add --format and --output, as in: --format merged --output merged"
    if in_a_run or names & {RUN_FILE, MANIFEST} or not any(map(_WEIGHTS.fullmatch, names)):
        what = "a .gguf file, or a folder of weights that is no part of a run"
        raise UserError(f"{name} is not an export: {what}.", fix)
    others = (n for n in names if not (_WEIGHTS.fullmatch(n) or _BESIDE_WEIGHTS.fullmatch(n)))
    if other := min(others, default=None):
        message = f"{name} is not an export, or not only that: it also holds {other}."
        raise UserError(message, "Name the .gguf file, or a folder that holds only the model.")
    return path


@dataclass(frozen=True)
class Repository:
    """A repository that the user's token may write to. It need not exist yet."""

    name: str
    public: bool

    @classmethod
    def checked(cls, name: str, public: bool) -> "Repository":
        """Asks the hub, and changes nothing there. A name with no owner is the user's own."""
        import huggingface_hub as hub
        from huggingface_hub.utils import validate_repo_id

        try:
            validate_repo_id(name)
        except ValueError as error:
            raise UserError(f"--push-to-hub: {error}", "Write it as OWNER/NAME.") from None
        if not hub.get_token():
            raise UserError("--push-to-hub needs a token, and there is none.", _WRITE_TOKEN)
        with _explained("The hub did not confirm the token", f"Check the network. {_WRITE_TOKEN}"):
            user = hub.whoami()
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise UserError(f"The token of {user['name']} may only read.", _WRITE_TOKEN, code="hub")
        repository = cls(name if "/" in name else f"{user['name']}/{name}", public)
        owners = [user["name"], *(organization["name"] for organization in user.get("orgs", ()))]
        with _explained(f"{repository.name} cannot be written to", _WRITE_TOKEN):
            if hub.repo_exists(repository.name):
                repository._files_if_as_promised()
                hub.auth_check(repository.name, write=True)
            elif (owner := repository.name.partition("/")[0]).lower() not in map(str.lower, owners):
                message = f"{user['name']} cannot create a repository under {owner}."
                raise UserError(message, f"Choose from {', '.join(owners)}.", code="hub")
        return repository

    def upload(self, export: Path, again: str, say: Callable[[str], None]) -> str:
        """Returns the repository's address. `again` is the command that retries."""
        import huggingface_hub as hub

        _refuse_if_base_is_local(export / "adapter_config.json", again)
        folder = export if export.is_dir() else export.parent
        paths = export.rglob("*") if export.is_dir() else [export]
        names = {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
        if export.is_dir():
            names = {name for name in names if "/." not in f"/{name}"}
        with _explained("The upload failed", f"The export is whole. To try again:\n{again}"):
            address = hub.create_repo(self.name, private=not self.public, exist_ok=True)
            before = self._files_if_as_promised()  # It may have changed during a long export.
            additions = [hub.CommitOperationAdd(name, folder / name) for name in sorted(names)]
            hub.create_commit(self.name, additions, commit_message="Upload with training-toolkit")
        if left := sorted(filter(_WEIGHTS.fullmatch, before - names)):
            say(
                f"{self.name} still holds earlier weights, which a program may load in place of "
                f"these: {', '.join(left)}. Delete them there."
            )
        return str(address)

    def _files_if_as_promised(self) -> set[str]:
        import huggingface_hub as hub

        info = hub.model_info(self.name)
        if not (info.private or self.public):
            fix = "Name another repository, or pass --public to upload to this one."
            raise UserError(f"{self.name} exists, and is public.", fix, code="hub")
        if info.private and self.public:
            fix = "Drop --public, or make it public in its settings on the hub."
            raise UserError(f"{self.name} exists, and is private.", fix, code="hub")
        return {file.rfilename for file in info.siblings or ()}


def _refuse_if_base_is_local(config: Path, again: str) -> None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if Path(base := json.loads(config.read_bytes())["base_model_name_or_path"]).is_absolute():
            message = f"{config} names its base by a path on this machine, {base}."
            raise UserError(message, f"Put the base's hub name there. Then upload it:\n{again}")


@contextmanager
def _explained(what: str, fix: str) -> Iterator[None]:
    from huggingface_hub import get_token

    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The hub's client raises its own errors and its HTTP library's.
        # A token from `hf auth login` is in no variable, so nothing else would mask it.
        reason = " ".join(str(error).replace(get_token() or MASK, MASK).split())[:400]
        raise UserError(f"{what}: {reason}", fix, code="hub") from None
