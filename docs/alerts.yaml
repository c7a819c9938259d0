# Prometheus's alert rules for the built-in server. They expect the scrape job to be called safeserve.
groups:
  - name: safeserve
    rules:
      - alert: SafeserveDown
        expr: up{job="safeserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: Read the last line of its log. If it has a key, the scrape job needs that too.
      - alert: SafeserveModelFailed
        expr: safeserve_model_failed == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.ModelName }} cannot serve, or its new version was refused."
          description: Read error and update_error at /v1/models.
      - alert: SafeserveErrors
        expr: |
          sum by (ModelName) (rate(safeserve_requests_total{outcome=~"internal|model_failed|unavailable|no_memory"}[5m]))
            / sum by (ModelName) (rate(safeserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests for {{ $labels.ModelName }} fail on the server's side."
          description: The log has a line with the cause for each.
      - alert: SafeserveOverloaded
        expr: |
          sum by (ModelName) (rate(safeserve_requests_total{outcome=~"overloaded|abandoned|timeout"}[5m]))
            / sum by (ModelName) (rate(safeserve_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.ModelName }} are refused or given up."
          description: Add instances. The log names the limit that was met.
      - alert: SafeserveEnginesLost
        expr: sum by (instance, ModelName) (increase(safeserve_restarts_total[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.ModelName }} keeps losing its engine."
          description: Find "engine was lost" in the log. A SIGKILL that nobody sent means that memory ran out.
      - alert: SafeserveWorkerFailed
        expr: safeserve_workers_failed > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.ModelName }} serves with fewer workers than it should."
          description: Read workers at /v1/models. If it blames a GPU, replace the machine.
      - alert: SafeserveStoreWarning
        expr: safeserve_store_warnings > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The model store of {{ $labels.instance }} cannot be read, or a model in it is passed over."
          description: Read warnings at /v1/models.
      - alert: SafeserveOverMemoryLimit
        expr: safeserve_memory_bytes > safeserve_memory_limit_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The models that are in use on {{ $labels.instance }} need more than --memory-limit."
          description: Add memory, or move models to another server.
      - alert: SafeserveServesEagerly
        expr: safeserve_mode{mode="eager"} == 1 and on (instance, ModelName, model_version) safeserve_fallbacks_total > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.ModelName }} answers rightly, but in its slowest mode."
          description: Follow the remedy under attempts at /v1/models.
