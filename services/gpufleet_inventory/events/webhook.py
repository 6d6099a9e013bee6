"""Posts each event to a URL, in order. The URL may hold a secret, so nothing here repeats it."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import httpx2
import tenacity
from sqlmodel import Session

import gpufleet
from gpufleet.inventory.v1.event_service_pb2 import Event
from gpufleet_inventory.events.history import History, Step
from gpufleet_inventory.store import counters
from gpufleet_inventory.store.replica import Replica
from gpufleet_rpc import errors, lifecycle, logs
from gpufleet_rpc.json_form import to_dict

POST_SECONDS = 10.0
LONGEST_RETRY_SECONDS = 60.0
# While nothing else happens, flapping is told of at most this often.
FLAPPING_PAUSE_SECONDS = 60.0
MAX_REFUSALS = 5
# Any other 4xx may be about one event, which must not hold back the rest for good.
_ABOUT_THE_RECEIVER = (401, 404, 405, 407, 408, 429)
_SHARD_KEY = "webhook"

log = logs.logger("inventory")


@asynccontextmanager
async def delivering(url: str | None, history: History, replica: Replica) -> AsyncIterator[None]:
    """One replica delivers at a time."""
    webhook = _Webhook(url, history) if url else None
    tasks: list[asyncio.Task[None]] = []

    async def start_or_stop() -> None:
        if not replica.covers(_SHARD_KEY):
            await lifecycle.abort(*tasks)
            tasks.clear()
        elif webhook and not tasks:
            tasks.append(lifecycle.spawn(webhook.keep_delivering()))

    await start_or_stop()
    try:
        with replica.listening(start_or_stop):
            yield
    finally:
        await lifecycle.abort(*tasks)


class _RefusedError(errors.UnavailableError):
    pass


class _Webhook:
    def __init__(self, url: str, history: History) -> None:
        self._url = _parse(url)
        self._history = history
        # A new webhook gets what happens from now on.
        self._delivered = history.sequence
        self._flapping_due = 0.0

    async def keep_delivering(self) -> None:
        counted: dict[str, int] = await _retrying()(self._history.run, counters.read)
        await self._advance(counted.get(counters.DELIVERED_EVENT, self._delivered))
        async with httpx2.AsyncClient(
            verify=await asyncio.to_thread(ssl.create_default_context),
            # A proxy's loopback is not ours.
            trust_env=self._url.host not in ("localhost", "127.0.0.1", "::1"),
            headers={"User-Agent": f"gpufleet/{gpufleet.__version__}"},
            timeout=None,
        ) as client:
            while True:
                step: Step = await _retrying()(self._next_step)
                if step.has_gap:
                    log.warning("events passed their retention before the webhook took them")
                for event in step.events:
                    await self._deliver(client, event)
                await self._advance(step.sequence)

    async def _advance(self, sequence: int) -> None:
        def keep(session: Session) -> None:
            # After a restore the number would stand for events that are yet to come.
            if counters.read(session)[counters.HISTORY_ID] == self._history.id:
                counters.raise_to(session, counters.DELIVERED_EVENT, sequence)

        self._delivered = sequence
        await _retrying()(self._history.run, keep)

    async def _next_step(self) -> Step:
        """An event that is held back gives its replacement time to come."""
        while True:
            step = await self._history.after(self._delivered)
            if step.sequence < self._history.sequence or not all(event.flap_count for event in step.events):
                return step
            try:
                async with asyncio.timeout(self._flapping_due - time.monotonic()):
                    await self._history.after(step.sequence)
            except TimeoutError:
                self._flapping_due = time.monotonic() + FLAPPING_PAUSE_SECONDS
                return step

    async def _deliver(self, client: httpx2.AsyncClient, event: Event) -> None:
        refusals = 0
        async for attempt in _retrying():
            with attempt:
                try:
                    await self._post(client, event)
                except _RefusedError as refusal:
                    if (refusals := refusals + 1) < MAX_REFUSALS:
                        raise
                    log.warning("webhook refused an event for good", id=event.id, reason=str(refusal))

    async def _post(self, client: httpx2.AsyncClient, event: Event) -> None:
        try:
            # The reply's body is never read, so it cannot be too long or too slow.
            async with (
                asyncio.timeout(POST_SECONDS),
                client.stream("POST", self._url, json=to_dict(event)) as reply,
            ):
                status = reply.status_code
        except Exception as error:
            # An error's text may quote the URL.
            raise errors.UnavailableError(f"The request ended in {type(error).__name__}.") from None
        if status // 100 != 2:
            is_refusal = status // 100 == 4 and status not in _ABOUT_THE_RECEIVER
            failure = _RefusedError if is_refusal else errors.UnavailableError
            raise failure(f"It answered with the status {status}.")


def _retrying() -> tenacity.AsyncRetrying:
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(errors.UnavailableError),
        wait=tenacity.wait_random_exponential(0.5, max=LONGEST_RETRY_SECONDS),
        before_sleep=_log_failure,
    )


def _log_failure(attempt: tenacity.RetryCallState) -> None:
    """Ever more seldom."""
    if attempt.outcome and attempt.attempt_number.bit_count() == 1:
        reason = str(attempt.outcome.exception())
        log.warning("webhook failed, trying again", attempt=attempt.attempt_number, reason=reason)


def _parse(url: str) -> httpx2.URL:
    try:
        parsed = httpx2.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and urlsplit(url).port != 0 and " " not in url:
            return parsed
    except (httpx2.InvalidURL, ValueError):
        pass
    raise errors.InvalidArgumentError("The webhook must be a URL, such as https://example.com/hooks/gpus.")
