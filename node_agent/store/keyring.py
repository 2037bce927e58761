"""What this node signs with, and whose signatures it believes."""

from fogorch.security.identity import Credentials
from fogorch.security.signing import Signed, Trust


class Keyring:
    def __init__(self, trust: Trust, credentials: Credentials) -> None:
        self.trust = trust
        self.renew(credentials)

    def renew(self, credentials: Credentials) -> None:
        self.trust.adopt(credentials)
        self.credentials = credentials
        self.identity = credentials.identity

    def sign(self, record: object) -> Signed:
        return self.trust.sign(record, self.credentials)
