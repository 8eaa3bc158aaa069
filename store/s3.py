"""What is particular to S3 and its likes."""

import os
from typing import Any

from eigenstream.store.read_ahead import THREADS

S3 = ("s3", "s3a")
LARGEST_PART = 5 << 30  # bytes
NO_KEYS = (
    "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "
    "or FSSPEC_S3_ANON=true for a public bucket, or AWS_EC2_METADATA_DISABLED=false for the "
    "instance's role"
)


def s3_options() -> dict[str, Any]:
    """For s3fs. No metadata service is asked for keys, unless the user has turned that on."""
    from aiobotocore.session import AioSession  # type: ignore[import-untyped]
    from fsspec.config import conf

    given = conf.get("s3", {})
    session = AioSession(profile=given.get("profile"))
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    own = {"max_pool_connections": 2 * THREADS, "retries": {"mode": "standard", "max_attempts": 3}}
    return {
        "session": session,
        # The environment gives text, in which "false" would be true.
        "anon": str(given.get("anon")).lower() in ("true", "1"),
        "config_kwargs": own | given.get("config_kwargs", {}),
        "max_concurrency": given.get("max_concurrency", 4),  # an upload holds 50 MB for each
        "use_listings_cache": False,
        "skip_instance_cache": True,
    }
