"""What a study may say: the shared settings, and a key for each protocol. No model or image is loaded to check it."""

from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, create_model, model_validator

from art_vit.errors import UserError
from art_vit.opening.description import listed
from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.sections import STUDY_KEYS, Settings

_ASKED_FOR = [protocol for protocol in PROTOCOLS.values() if protocol.key]

if TYPE_CHECKING:
    _WithProtocols = Settings
else:
    _KEYS: dict[str, Any] = {p.key: (Annotated[list[p.section], BeforeValidator(listed)], []) for p in _ASKED_FOR}
    _WithProtocols = create_model("_WithProtocols", __base__=Settings, **_KEYS)


class Study(_WithProtocols):
    @model_validator(mode="after")
    def _suits_its_protocols(self) -> Self:
        for protocol in _ASKED_FOR:
            for section in protocol.sections(self):
                protocol.check(section, self)
        if not self.require and not any(protocol.sections(self) for protocol in _ASKED_FOR):
            raise UserError(f"The study attacks nothing. Add one of: {', '.join(p.key for p in _ASKED_FOR)}.")
        return self


STUDY_KEYS.update(Study.model_fields)
