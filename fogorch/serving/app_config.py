"""`MY_APP_CONFIG`, by which DECENTER's AI package is set up."""

import re

from pydantic import BaseModel, ConfigDict

from fogorch.errors import InputError
from fogorch.serving import protocol

VARIABLE = "MY_APP_CONFIG"


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, protected_namespaces=())


class _Input(_Part):
    url: str = ""


class _Output(_Part):
    url: dict[str, str] | str = ""


class _AiModel(_Part):
    url: str = ""
    model_name: str = ""
    model_version: str = ""


class _Autostart(_Part):
    value: bool = True


class AppConfig(_Part):
    input: _Input = _Input()
    output: _Output = _Output()
    ai_model: _AiModel = _AiModel()
    autostart: _Autostart = _Autostart()

    @classmethod
    def parse(cls, text: str) -> "AppConfig":
        try:
            return protocol.parse(cls, text.strip() or "{}")
        except InputError as error:
            raise InputError(f"{VARIABLE}: {error}") from None

    @property
    def outputs(self) -> dict[str, str]:
        return self.output.url if isinstance(self.output.url, dict) else {"result": self.output.url}

    @property
    def reference(self) -> str:
        """In the cluster's registry, which stands in for the repository at `ai_model.url`."""
        version = re.sub(r"^(\d+)\.0$", r"\1", self.ai_model.model_version)  # The paper's are floats.
        return ":".join(filter(None, (self.ai_model.model_name, version)))
