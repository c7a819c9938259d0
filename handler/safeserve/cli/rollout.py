"""Carries out a deployment, and undoes what it has done when a step fails."""

import argparse
import contextlib
import itertools
import json
import re
from typing import Any, NamedTuple

from safeserve.aws import client, endpoint, removal, update
from safeserve.aws.client import AwsCall
from safeserve.aws.deployment import ERROR_RATE, TAG, Deployment, Instances, alarm_name
from safeserve.cli import load_generator as load
from safeserve.cli import loadtest
from safeserve.core.errors import FatalError
from safeserve.core.log import log

_FIRST_ANSWER_TRIES = 10  # A stock image is healthy before its model has loaded.
_REQUESTS_PER_POLL = 8
_LEAST_FAILURES = 3  # Fewer may be our own network's.


class SmokeTest(NamedTuple):
    """The requests that try the endpoint out."""

    bodies: list[bytes]
    content_type: str
    target: dict[str, str]  # which of a multi-model endpoint's models gets them


class _Canary:
    """Our own requests during an update. They give the alarm traffic, and notice what it cannot, such as a 429.

    A reply does not say which version gave it, so failures count only if the live version answered beforehand.
    """

    def __init__(self, session: Any, plan: Deployment, trial: SmokeTest) -> None:
        self._session, self._plan, self._bodies = session, plan, itertools.cycle(trial.bodies)
        self._send = load.to_endpoint(session, plan.name, 1, trial.content_type, trial.target)
        self._sent, self._failures = 0, list[str]()
        self._judges = not any(self._send(next(self._bodies)) for _ in range(_REQUESTS_PER_POLL))

    @property
    def _failed(self) -> bool:
        failures = len(self._failures)
        return self._judges and failures >= _LEAST_FAILURES and failures > ERROR_RATE * self._sent

    def poll(self) -> None:
        for _ in range(_REQUESTS_PER_POLL):
            if self._failed:
                break
            self._sent += 1
            self._failures += filter(None, [self._send(next(self._bodies))])
        if self._failed and isinstance(self._plan.hosting, Instances):  # CloudWatch soon resets it, so at every poll.
            with contextlib.suppress(*client.errors()):  # Then the update is rolled back once it has ended.
                self._session.client("cloudwatch").set_alarm_state(
                    AlarmName=alarm_name(self._plan.version), StateValue="ALARM", StateReason=self._cause()
                )

    def require_passed(self) -> None:
        if self._failed:
            raise FatalError(self._cause())

    def _cause(self) -> str:
        return f"{len(self._failures)} of {self._sent} trial requests failed, the last with {self._failures[-1][:200]}."


def check_account(session: Any, plan: Deployment, live: update.Live | None, alarms: list[str]) -> None:
    if (region := client.bucket_region(session, plan.root.bucket)) not in (None, session.region_name):
        raise FatalError(f"The bucket {plan.root.bucket} is in {region}, and the endpoint in {session.region_name}.")
    if live is None:
        if taken := endpoint.taken(session, plan.name, plan.root):
            remedy = f"Add --update, choose another name, or run: {_teardown_command(session, plan)}"
            raise FatalError(f"{taken} exists already. {remedy}")
        return
    if update.find_live(session, plan.name).config.tags != live.config.tags:
        raise FatalError(f"Someone else has changed {plan.name} meanwhile. Run this again.")
    update.check_alarms(session, alarms)
    if not isinstance(hosting := plan.hosting, Instances):
        return
    moves = hosting.type != live.variant["InstanceType"]
    resizes = hosting.number != live.variant["InitialInstanceCount"] and not hosting.most
    if (moves or resizes) and removal.autoscales(session, plan.name):
        remedy = "To change its type, use a new name" if moves else "Give --max-instances and --target-invocations too"
        raise FatalError(f"{plan.name} autoscales. {remedy}.")


def create(session: Any, plan: Deployment, calls: list[AwsCall], trial: SmokeTest, parsed: argparse.Namespace) -> None:
    try:
        endpoint.make(session, calls)
        endpoint.require_in_service(endpoint.wait(session.client("sagemaker"), plan.name), plan.name)
        endpoint.make(session, plan.scaling_calls())
        _try_out(session, plan, trial, parsed)
    except BaseException as cause:
        log.error("the deploy failed, so what it created is being removed: %s", str(cause) or "it was interrupted")
        log.info("SageMaker first finishes creating the endpoint, which can take an hour")
        try:
            for removed in removal.tear_down(session, plan.name, plan.root, plan.own_tags):
                log.info("removed %s", removed)
        except (Exception, KeyboardInterrupt) as error:
            state = str(error) or f"The endpoint {plan.name} may still be running and costing money."
            log.error("not everything is removed. %s Run: %s", state, _teardown_command(session, plan))
        raise


def replace(
    session: Any,
    plan: Deployment,
    live: update.Live,
    calls: list[AwsCall],
    trial: SmokeTest,
    parsed: argparse.Namespace,
) -> None:
    for removed in removal.remove_version(session, plan.name, plan.version, plan.root, {TAG: plan.name}):
        log.info("removed %s, which an earlier run left", removed)
    if taken := endpoint.taken(session, plan.version, plan.root, ("endpoint_config", "model")):
        raise FatalError(f"{taken} exists, and is not one of {plan.name}'s. The new version needs that name.")
    try:
        endpoint.make(session, calls[:-1])
        canary = _Canary(session, plan, trial)
    except BaseException:
        log.error("%s goes on running as it was", plan.name)
        update.clean_up(session, plan.name, plan.root)
        raise
    try:
        update.change(session, live, calls[-1], canary.poll)
    except update.RolledBack:
        update.clean_up(session, plan.name, plan.root)
        raise
    try:
        canary.require_passed()
        _try_out(session, plan, trial, parsed)
    except KeyboardInterrupt:
        log.error("%s goes on running with the new version, which has not passed its load test", plan.name)
        raise
    except Exception as error:
        log.error("the new version failed its trial, so %s is being rolled back: %s", plan.name, error)
        try:
            endpoint.wait(session.client("sagemaker"), plan.name)  # The load may have set autoscaling off.
            roll_back(session, plan.name, dry_run=False)
        except BaseException:
            log.error("the new version may still be serving. Run: safeserve deploy --name %s --rollback", plan.name)
            raise
        raise
    update.clean_up(session, plan.name, plan.root)
    try:
        endpoint.make(session, plan.tagging_calls(live.endpoint["EndpointArn"]) + plan.scaling_calls())
    except client.errors() as error:
        raise FatalError(
            f"The new version serves, and the endpoint's tags or autoscaling are not set: {error}"
        ) from None


def roll_back(session: Any, name: str, dry_run: bool) -> None:
    live = update.find_live(session, name)
    call = update.rollback_call(live, removal.autoscales(session, name))
    if dry_run:
        print(f"{call.service} {call.operation} {json.dumps(call.arguments, indent=2)}\nNothing was changed.")
        return
    update.change(session, live, call)
    update.clean_up(session, live.name, removal.root_of(live.model))
    print(f"{live.name} is back on the version before.")


def _try_out(session: Any, plan: Deployment, trial: SmokeTest, parsed: argparse.Namespace) -> None:
    runtime, first = session.client("sagemaker-runtime"), {"Body": trial.bodies[0], "ContentType": trial.content_type}
    for tries_left in reversed(range(_FIRST_ANSWER_TRIES)):
        log.info("waiting for a first answer")
        try:
            runtime.invoke_endpoint(EndpointName=plan.name, **first, **trial.target)["Body"].read()
            break
        except client.errors() as error:
            if not tries_left or not re.search("timed out|timeout|ModelNotReady", str(error), re.IGNORECASE):
                raise
    log.info("load-testing")
    if not isinstance(plan.hosting, Instances):  # More would be throttled.
        parsed.clients = min(parsed.clients, plan.hosting.concurrency)
    send = load.to_endpoint(session, plan.name, parsed.clients, trial.content_type, trial.target)
    loadtest.judge(load.run(send, trial.bodies, parsed.clients, parsed.seconds or 10), parsed)


def _teardown_command(session: Any, plan: Deployment) -> str:
    return f"safeserve teardown {plan.name} --bucket {plan.root.url} --region {session.region_name}"
