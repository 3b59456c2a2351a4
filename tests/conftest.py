import subprocess
from types import SimpleNamespace

import pytest

from bench.relay_servers import server_folder


@pytest.fixture(scope="session")
def certificates():
    """Two self-signed certificates for the same names: `trusted` and `stranger`."""
    names = "subjectAltName=DNS:localhost,DNS:partner.test,DNS:other.test,IP:127.0.0.1,IP:::1"
    with server_folder() as folder:
        made = {}
        for name in "trusted", "stranger":
            cert, key = folder / f"{name}.crt", folder / f"{name}.key"
            command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
            subprocess.run(
                [*command.split(), "-addext", names, "-keyout", key, "-out", cert],
                check=True,
                capture_output=True,
            )
            key.chmod(0o644)
            made[name] = SimpleNamespace(cert=cert, key=key)
        yield SimpleNamespace(**made)
