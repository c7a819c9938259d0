"""List the versions that `safeserve push` has put below an S3 prefix, oldest first."""

import argparse
import json

from safeserve.archives import registry
from safeserve.archives.source import checksum_beside, registry_entry
from safeserve.aws import client
from safeserve.core.errors import FatalError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("place", metavar="s3://BUCKET[/PREFIX][/NAME]", help="with NAME, only that model's")
    parser.add_argument("--json", action="store_true", help="print them as JSON, with their checksums")
    parser.add_argument("--region", help="the AWS region (default: that of your AWS configuration)")


def run(parsed: argparse.Namespace) -> int:
    root, rows = client.Location.parse(parsed.place), []
    with client.session(parsed.region) as session:
        s3 = session.client("s3")
        for place, size, pushed in sorted(registry.archives(s3, root), key=lambda each: each.pushed):
            if (entry := registry_entry(place.url)) and (checksum := checksum_beside(s3, place)):
                about = {"pushed": pushed.isoformat(), "bytes": size, "sha256": checksum, "address": place.url}
                rows.append({"name": entry[0], "version": entry[1]} | about)
    if not rows:
        raise FatalError(f"`safeserve push` has put nothing below {root.url}.")
    if parsed.json:
        print(json.dumps(rows, indent=2))
        return 0
    for row in rows:
        print("{name}  {version}  {pushed}  {bytes:,} bytes  {address}".format_map(row))
    return 0
