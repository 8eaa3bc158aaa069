"""Hosting a server: on its own with `serve`, or inside a fit."""

import hashlib
import logging
import os
import re
import secrets
import shutil
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import torch

from eigenstream.core.devices import CPU
from eigenstream.core.errors import EigenstreamError, InputError
from eigenstream.launch.console import size
from eigenstream.proto.access import Access
from eigenstream.server.checkpoints import Checkpoints
from eigenstream.server.hub import Hub
from eigenstream.server.loops import running
from eigenstream.store.locations import is_local
from eigenstream.store.malloc import resident_bytes, share_blas_buffers, trim_above, tune_malloc
from eigenstream.worker.tasks.shards import device_for

log = logging.getLogger("eigenstream.server")
_LEAST_GIGABYTES = 0.1  # of a budget on the CPU, since the slack alone is over half of that
_TRIM_SECONDS = 0.1  # also how soon a signal is seen that lands on another thread


def named_device(name: str | None) -> torch.device:
    """The device that `--device` names. By default it is the first GPU, if there is one."""
    if name is None:
        return device_for(0)
    if name == "cpu":
        return CPU
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", name)):
        raise InputError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (index := int(match[1] or 0)) >= count:
        found = ", ".join(["cpu", *(f"cuda:{number}" for number in range(count))])
        raise InputError(f"there is no device {name} here; torch finds only {found}")
    return torch.device("cuda", index)


def slack(budget: int) -> int:
    """Bytes for libraries that load at first use, and for the gaps in the heap."""
    return 46_000_000 + budget // 10


def serve_until_stopped(
    listen: str,
    metrics: str,
    state: Path,
    device: torch.device,
    gigabytes: float | None,
    seconds: float,
    access: Access,
) -> None:
    from eigenstream.server.metrics import exporting
    from eigenstream.server.service import check_exposure, listening

    check_exposure(listen, access)
    if device.type == "cpu" and gigabytes and not gigabytes >= _LEAST_GIGABYTES:
        raise InputError(f"--memory is in GB, and a server needs at least {_LEAST_GIGABYTES:g}")
    share_blas_buffers()
    tune_malloc()
    stopped, idle = threading.Event(), resident_bytes()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopped.set())
    with closing(Checkpoints(state)) as checkpoints:
        hub = Hub(checkpoints, int(gigabytes * 1e9) if gigabytes else None, device)
        hub.budget.slack = slack(hub.budget.limit) if device.type == "cpu" else 0
        tune_malloc(hub.budget.ram)
        with running(hub, seconds), ExitStack() as stack:
            address = stack.enter_context(listening(hub, listen, access, health=True))
            scraped = None if metrics == "off" else stack.enter_context(exporting(hub, metrics))
            log.info("computing on %s, with a budget of %s", device, size(hub.budget.limit))
            if scraped:
                log.info("metrics on http://%s/metrics", scraped)
            log.info("listening on %s", address)
            while not stopped.wait(_TRIM_SECONDS):
                trim_above(idle + hub.budget.ram // 2)
        hub.save()
        log.info("saved and stopped")


def state_folder(out: Path) -> Path:
    """Where a fit keeps its checkpoints: beside its output or, for a URL, in the user's home."""
    if is_local(out):
        return out.with_name(f".{out.name}.state")
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return home / "eigenstream" / hashlib.sha256(str(out).encode()).hexdigest()[:32]


@contextmanager
def embedded_hub(out: Path, jobs: Collection[str]) -> Iterator[Hub]:
    """A hub whose state is kept until the fit has ended, so that a rerun resumes these jobs."""
    folder = state_folder(out)
    resumed = any(folder.glob("job-*"))
    with closing(Checkpoints(folder, only=jobs)) as checkpoints:
        hub = Hub(checkpoints, device=device_for(0))
        hub.budget.own_server = True
        try:
            with running(hub):
                yield hub
        except BaseException as error:
            # After bad input a rerun would get no further, but an earlier run's work still might.
            if isinstance(error, InputError) and not resumed:
                shutil.rmtree(folder)
            else:
                with suppress(EigenstreamError):
                    hub.save()
            raise
        shutil.rmtree(folder)


def fresh_access(*, tls: bool) -> tuple[Access, Access]:
    """A new token, and certificate if asked, as an embedded server and its clients hold them."""
    token = secrets.token_urlsafe(32)
    if not tls:
        return Access(token), Access(token)
    name = "eigenstream"
    cert, key = self_signed(name)
    return Access(token, cert=cert, key=key), Access(token, ca=cert, server_name=name)


def self_signed(name: str) -> tuple[bytes, bytes]:
    """A certificate and its key, in PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    span = now - timedelta(days=1), now + timedelta(days=365)
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), serial, *span)
    names = x509.SubjectAlternativeName([x509.DNSName(name)])
    cert = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return cert.public_bytes(pem), key.private_bytes(pem, form, serialization.NoEncryption())
