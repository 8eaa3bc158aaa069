"""The `export` and `delete` commands."""

from contextlib import closing
from pathlib import Path

from eigenstream.launch.console import say
from eigenstream.proto import service_pb2 as pb
from eigenstream.proto.access import Access
from eigenstream.proto.link import PROTOCOL
from eigenstream.store.atomic import check_writable, replacing
from eigenstream.worker.client.remote import Remote


def export_job(address: str, access: Access, job: str, out: Path, partial: bool) -> None:
    check_writable(out)
    with closing(Remote(address, access)) as link:
        reply = link.export(pb.ExportRequest(protocol=PROTOCOL, job=job, partial=partial))
    with replacing(out) as file:
        file.write(reply.result)
    say(f"wrote {out}")


def delete_job(address: str, access: Access, job: str) -> None:
    with closing(Remote(address, access)) as link:
        link.delete(pb.DeleteRequest(protocol=PROTOCOL, job=job))
    say(f"deleted job {job!r}")
