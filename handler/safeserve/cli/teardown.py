"""Remove what `safeserve deploy` created, and nothing else."""

import argparse

from safeserve.aws import client, removal
from safeserve.core.errors import FatalError
from safeserve.core.log import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the endpoint's name")
    parser.add_argument("--bucket", help="where to look for the archive, if the deploy ended before it made a model")
    parser.add_argument("--region", help="the AWS region (default: that of your AWS configuration)")


def run(parsed: argparse.Namespace) -> int:
    root, removed = client.Location.parse(parsed.bucket) if parsed.bucket else None, None
    with client.session(parsed.region) as session:
        try:
            for removed in removal.tear_down(session, parsed.name, root):
                print(f"Removed {removed}", flush=True)
        except FatalError as error:
            raise FatalError(f"{error} Run this again once the cause is mended.") from None
        except KeyboardInterrupt:
            log.error("%s may still be running and costing money. Run this again to finish", parsed.name)
            raise
        if removed is None:
            print(f"Nothing that safeserve made for {parsed.name} is left in {session.region_name}.")
    return 0
