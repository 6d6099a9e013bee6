"""The client's calls about events."""

from collections.abc import Generator
from datetime import datetime

from gpufleet._calls.base import PAGE_SIZE, Calls
from gpufleet.inventory.v1 import event_service_pb2 as api


class EventCalls(Calls):
    """The part of `Client` that is about events."""

    def list_events(
        self, *, instance: str = "", since: datetime | None = None, limit: int | None = None
    ) -> api.ListEventsResponse:
        """Newest first, as one reply. It has a `next_page_token` if `limit` left some out."""
        request = api.ListEventsRequest(instance=instance)
        if since is not None:
            request.since_time.FromNanoseconds(int(since.timestamp() * 1e9))
        whole = api.ListEventsResponse()
        while True:
            wanted = PAGE_SIZE if limit is None else min(limit - len(whole.events), PAGE_SIZE)
            request.page_size = max(wanted, 1)
            page = self._connection.call(request, api.ListEventsResponse)
            whole.events.extend(page.events[:wanted])
            whole.resume_token = whole.resume_token or page.resume_token
            whole.next_page_token = request.page_token = page.next_page_token
            if not page.next_page_token or len(whole.events) == limit:
                return whole

    def watch_events(
        self, *, instance: str = "", resume_token: str = ""
    ) -> Generator[api.WatchEventsResponse, None, None]:
        """What happens after `resume_token`, or from now, until `UnavailableError` is raised."""
        request = api.WatchEventsRequest(resume_token=resume_token, instance=instance)
        return self._connection.stream(request, api.WatchEventsResponse)
