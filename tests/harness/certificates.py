"""Throw-away certificate authorities, made with the openssl command."""

from typing import NamedTuple

from harness.processes import run


class Identity(NamedTuple):
    certificate: str
    key: str


class Authority:
    def __init__(self, directory, name):
        self._stem = directory / name
        self.certificate, self._key = self._make(
            "ca", "basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"
        )

    def issue(self, name, *extensions):
        signer = ("-CA", self.certificate, "-CAkey", self._key)
        return self._make(name, "basicConstraints=CA:FALSE", *extensions, signer=signer)

    def _make(self, name, *extensions, signer=()):
        made = Identity(f"{self._stem}-{name}.pem", f"{self._stem}-{name}.key")
        run(
            *("openssl", "req", "-config", "/dev/null", "-x509", "-days", "2", "-nodes", *signer),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-subj", f"/CN={self._stem.name}-{name}"),
            *(f"-addext={extension}" for extension in extensions),
            *("-out", made.certificate, "-keyout", made.key),
        )
        return made
