"""Upload an archive to S3 under a version, with its checksum."""

import argparse
from pathlib import Path

from safeserve.archives import registry
from safeserve.archives.writer import TAR
from safeserve.aws import client, images
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.hosts.jvm.manifest import model_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", type=Path, metavar="ARCHIVE", help="a .mar or a model.tar.gz")
    parser.add_argument("destination", metavar="s3://BUCKET[/PREFIX]")
    parser.add_argument("--name", help="the folder below the prefix (default: the archive's name)")
    parser.add_argument("--version", help="default: a .mar's own version, or else the start of the checksum")
    parser.add_argument("--presign", action="store_true", help="print a URL that TorchServe can register for an hour")
    parser.add_argument("--group", help="a SageMaker model package group to add it to, created if need be")
    parser.add_argument("--image", help="for the model package (default: that of `deploy`, for GPUs)")
    parser.add_argument("--region", help="the AWS region (default: that of your AWS configuration)")


def run(parsed: argparse.Namespace) -> int:
    if parsed.group and not parsed.archive.name.endswith(TAR):
        raise FatalError(
            f"A model package needs a model.tar.gz. Run: safeserve package {parsed.archive} -o model.tar.gz"
        )
    root = client.Location.parse(parsed.destination)
    release = registry.plan_release(parsed.archive, root, parsed.name and model_name(parsed.name), parsed.version)
    with client.session(parsed.region) as session:
        from botocore.config import Config

        image = parsed.group and images.choose(parsed.image, session.region_name, gpu=True)
        # A signed URL has to name the bucket's own region, and newer regions refuse the global host.
        on_aws = ".amazonaws.com" in session.client("s3").meta.endpoint_url
        config = Config(signature_version="s3v4", s3={"addressing_style": "virtual"} if on_aws else None)
        s3 = session.client("s3", region_name=client.bucket_region(session, root.bucket), config=config)
        log.info("uploading %s, with SHA-256 %s", parsed.archive, release.sha256)
        if not registry.upload(s3, parsed.archive, release):
            log.info("version %s was there already, with the same contents", release.version)
        place = release.location
        print(s3.generate_presigned_url("get_object", place.arguments, 3600) if parsed.presign else place.url)
        if parsed.group:
            print(registry.register(session.client("sagemaker"), parsed.group, image, release))
    return 0
