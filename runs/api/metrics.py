"""`/metrics`, for Prometheus. Read from the database at each scrape, so that counting slows no run or call."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.db.models import Count, Min, Sum
from django.http import HttpResponse
from django.utils import timezone
from rest_framework.views import APIView

from harness_site.auth.caller import DEFAULT_TENANT, Caller, Scope
from harness_site.errors import Forbidden
from harness_site.rest.api import endpoint
from harness_site.serving.admission import streams
from runs.models import Approval, DailySpend, Leased, Run

if TYPE_CHECKING:
    from prometheus_client import Metric


class Figures:
    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        work = GaugeMetricFamily("harness_work", "Stored runs, jobs and webhook deliveries.", labels=["kind", "status"])
        kinds: list[Any] = [model for model in apps.get_models() if issubclass(model, Leased)]
        for kind in kinds:
            counts = dict(kind.objects.values_list("status").annotate(Count("pk")))
            for status in kind.Status.values:
                work.add_metric([kind._meta.model_name, status], counts.get(status, 0))
        yield work

        now = timezone.now()
        # A run that is not due waits for an earlier run of its conversation, so more workers would not help.
        due = Run.objects.filter(status=Run.Status.QUEUED, due_at__isnull=False)
        waited = now - (due.aggregate(oldest=Min("created_at"))["oldest"] or now)
        yield GaugeMetricFamily(
            "harness_queue_wait_seconds", "The age of the oldest run that waits for a slot.", waited.total_seconds()
        )
        pending = Approval.objects.filter(status=Approval.Status.PENDING).count()
        yield GaugeMetricFamily("harness_approvals_pending", "Calls that wait for a person.", pending)
        yield GaugeMetricFamily("harness_open_streams", "Event streams open on this process.", streams.used)

        cost = CounterMetricFamily("harness_cost_usd", "Spent on models whose price is known.", labels=["model"])
        tokens = CounterMetricFamily("harness_tokens", "Prompt and completion tokens.", labels=["model"])
        for model, usd, count in DailySpend.objects.values_list("model").annotate(Sum("cost_usd"), Sum("tokens")):
            cost.add_metric([model], usd)
            tokens.add_metric([model], count)
        yield from (cost, tokens)


class MetricsApi(APIView):
    schema = None

    @endpoint()
    def get(self, caller: Caller) -> HttpResponse:
        from prometheus_client import PROCESS_COLLECTOR, generate_latest

        caller.require(Scope.RUNS_READ)
        if caller.tenant != DEFAULT_TENANT:
            raise Forbidden("The metrics cover every tenant, so they need a key of the default tenant.")
        text = generate_latest(Figures()) + generate_latest(PROCESS_COLLECTOR)
        return HttpResponse(text, content_type="text/plain; version=0.0.4; charset=utf-8")
