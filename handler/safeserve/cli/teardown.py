"""Remove what `safeserve deploy` created, and nothing else."""

import argparse

from safeserve.aws import client, endpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the endpoint's name")
    parser.add_argument("--bucket", help="where to look for the archive, if the deploy ended before it made a model")
    parser.add_argument("--region", help="the AWS region (default: that of your AWS configuration)")


def run(parsed: argparse.Namespace) -> int:
    root, removed = client.Location.parse(parsed.bucket) if parsed.bucket else None, None
    with client.session(parsed.region) as session:
        for removed in endpoint.tear_down(session, parsed.name, root):
            print(f"Removed {removed}", flush=True)
        if removed is None:
            print(f"Nothing of {parsed.name} is left in {session.region_name}.")
    return 0
