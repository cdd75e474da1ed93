"""Reading a TOML file into a model, with errors that say where it is wrong."""

import tomllib
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from perdure.core.errors import Refused
from perdure.core.text import brief, decode_text


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


T = TypeVar("T", bound=Table)


def read_toml(file: Path, model: type[T]) -> T:
    try:
        return model.model_validate(tomllib.loads(decode_text(file.read_bytes(), str(file))))
    except OSError as error:
        raise Refused(f"Cannot read {file}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        raise Refused(f"{file} is not valid TOML: {error}.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        is_unknown = problem["type"] == "extra_forbidden"
        detail = "no such setting" if is_unknown else problem["msg"].removeprefix("Value error, ")
        raise Refused(
            f"{file} is not valid at {brief('.'.join(map(str, problem['loc'])))}: {detail}."
        ) from None
